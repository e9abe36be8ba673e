"""Computes one layer of a stacked value from one layer of what it is made of.

A layer is a slice of length 1 along the stack's axis. It keeps the stack's rank, so operations keep their axes.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from .. import fusion
from ..blocks import ELEMENTWISE, TRANSCENDENTAL
from ..fusion import Graph, Node

REDUCTIONS = {"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum"}
_ELEMENTWISE = {
    *ELEMENTWISE,
    *TRANSCENDENTAL,
    *("add_any", "cbrt", "ceil", "clamp", "conj", "cos", "erf", "exp2", "expm1", "floor", "integer_pow", "is_finite"),
    *("log1p", "logistic", "nextafter", "real", "reduce_precision", "rem", "sign", "sin", "square", "tanh", "atan2"),
    *("bitcast_convert_type", "convert_element_type", "copy", "copy_p", "name", "stop_gradient"),
    *("device_put", "psum_invariant", "pvary", "reshard", "sharding_constraint"),
    *(marker.name for marker in fusion.MARKERS),
}


class Slice(NamedTuple):
    """A layer of a graph's value along `axis`, or with None the whole value."""

    value: int
    axis: int | None


def input_slices(graph: Graph, node: Node, axis: int) -> list[Slice] | None:
    """What gives a layer of the node's outputs along `axis`, or None if each layer needs the others."""
    if node.effectful or not node.outputs:
        return None
    name, params, shape = node.name, node.params, graph.avals[node.outputs[0]].shape
    shapes = [graph.avals[value].shape for value in node.inputs]
    axes: Sequence[int | None]
    if fusion.cuts_blocks(node, axis) or (len(node.outputs) > 1 and node.primitive not in fusion.MARKERS):
        return None
    if name in _ELEMENTWISE or (name == "concatenate" and params["dimension"] != axis):
        axes = [axis if own and own[axis] > 1 else None for own in shapes]
    elif name == "transpose":
        axes = [params["permutation"][axis]]
    elif name == "broadcast_in_dim":
        sources = {new: old for old, new in enumerate(params["broadcast_dimensions"]) if shapes[0][old] > 1}
        axes = [sources.get(axis)]
    elif name in REDUCTIONS:
        axes = [[old for old in range(len(shapes[0])) if old not in params["axes"]][axis]]
    elif name in ("reshape", "squeeze") and (name == "squeeze" or params["dimensions"] is None):
        place = math.prod(shape[:axis]), shape[axis]
        axes = [old for old, size in enumerate(shapes[0]) if (math.prod(shapes[0][:old]), size) == place]
    else:
        return None
    return list(map(Slice, node.inputs, axes)) if len(axes) == len(node.inputs) else None


def output_axis(graph: Graph, node: Node, axes: Mapping[int, int | None]) -> int | None:
    """The axis of the node's outputs whose layers need only the layers of its inputs along their `axes`, if any."""
    for axis, size in enumerate(graph.avals[node.outputs[0]].shape):
        slices = input_slices(graph, node, axis) if size > 1 else None
        if slices and all(axes.get(value, own) == own for value, own in slices):
            return axis
    return None


class Recipe:
    """How to compute some layers.

    Attributes:
        steps: The nodes in order, each with its outputs' axis and its inputs.
        sources: What they start from: the `given` values, and whatever cannot be computed a layer at a time.
    """

    def __init__(self, graph: Graph, wanted: Iterable[Slice], given: Collection[int] = ()) -> None:
        self.graph = graph
        steps: dict[tuple[int, int], list[Slice]] = {}
        sources: dict[Slice, None] = {}
        pending = list(wanted)
        while pending:
            value, axis = part = pending.pop()
            node = None if value in given else graph.producer(value)
            if node is None or axis is None or (inputs := input_slices(graph, node, axis)) is None:
                sources[part] = None
            elif (graph.producers[value], axis) not in steps:
                steps[graph.producers[value], axis] = inputs
                pending += inputs
        self.steps = [(graph.nodes[position], axis, inputs) for (position, axis), inputs in sorted(steps.items())]
        self.sources = [part for part in sources if part.value not in graph.literals or part.axis is not None]

    def run(
        self, index: jax.Array, sources: Mapping[Slice, jax.Array], literals: Mapping[int, Any]
    ) -> dict[Slice, Any]:
        """Everything that it computes for layer number `index`."""
        layers = {Slice(value, None): literal for value, literal in literals.items()} | dict(sources)
        for node, axis, inputs in self.steps:
            outputs = _for_one_layer(node, axis).bind([layers[part] for part in inputs])
            if node.primitive is fusion.index_p:
                outputs = [_in_stack(outputs[0], self.graph.avals[node.outputs[0]].shape, axis, index)]
            layers.update({Slice(value, axis): array for value, array in zip(node.outputs, outputs)})
        return layers


def _for_one_layer(node: Node, axis: int) -> Node:
    def cut(shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:axis], 1, *shape[axis + 1 :])

    changes: dict[str, Callable[[Any], Any]] = {
        "shape": cut,
        "new_sizes": cut,
        "avals": lambda avals: tuple(aval.update(shape=cut(aval.shape)) for aval in avals),
        "layout": lambda layout: (
            layout._replace(shape=cut(layout.shape)) if node.primitive in fusion.MARKERS else layout
        ),
    }
    return node._replace(params={key: changes[key](x) if key in changes else x for key, x in node.params.items()})


def _in_stack(positions: jax.Array, shape: tuple[int, ...], axis: int, index: jax.Array) -> jax.Array:
    """Elements' positions in a layer as positions in the whole stack, so that they are dithered as in any step."""
    run = math.prod(shape[axis + 1 :])
    offset = index.astype(np.uint32) * np.uint32(run % 2**32)
    if (runs := math.prod(shape[:axis])) > 1:
        earlier = lax.iota(np.uint32, runs).reshape(*shape[:axis], *[1] * (len(shape) - axis))
        offset += earlier * np.uint32(run * (shape[axis] - 1) % 2**32)
    return positions + offset
