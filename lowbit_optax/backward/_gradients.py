"""A loss and its gradients as a graph, whose backward pass can be run more than once, and a layer at a time."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from .. import fusion, trees
from ..trees import PyTree
from ._layers import Recipe, Slice
from ._loops import Layer, Loop, Stack, is_sliced_as_bits, run_loop

_MAKE_GRADIENTS = {"dot_general", "conv_general_dilated", "reduce_sum", "scatter-add", "ragged_dot_general"}


class Stacked(NamedTuple):
    """A gradient whose layers along `axis` come one by one from the `scan` that is node number `loop`."""

    loop: int
    axis: int


class Rider(NamedTuple):
    """Work for a backward loop to do on each layer.

    Attributes:
        gradients: The gradients that it takes a layer of, by their positions among the parameters.
        rewritten: The stacks that it writes over.
        visit: From the layer and its gradients, makes the new layers of those stacks, and any other results.
        finish: Takes the stacks as they end, and those results, stacked.
    """

    gradients: Sequence[int]
    rewritten: Sequence[Stack]
    visit: Callable[[Layer, Sequence[jax.Array]], tuple[Sequence[jax.Array], PyTree]]
    finish: Callable[[Sequence[jax.Array], PyTree], None]


class Gradients:
    """Traces `loss`, which returns a value and anything else, and computes no more of it than is asked for.

    Attributes:
        types: The gradients' types, as a tree like the parameters.
        stacked: By position among the parameters, the gradients that a loop can give a layer at a time.
        held: Those that a loop can only give whole, and why.
    """

    def __init__(self, loss: Callable[[PyTree], tuple[jax.Array, PyTree]], params: PyTree) -> None:
        def seeded(params: PyTree, seed: jax.Array) -> tuple[jax.Array, PyTree]:
            value, aux = loss(params)
            return value * seed.astype(jax.typeof(value).dtype), (value, aux)

        gradient = jax.grad(seeded, has_aux=True)
        jaxpr, (self.types, results) = jax.make_jaxpr(gradient, return_shape=True)(params, np.float32(1))
        graph = self._graph = fusion.Graph(jaxpr)
        weights = jax.tree.leaves(params)
        *self._weights, self._seed = graph.inputs
        self._gradients, self._results = graph.outputs[: len(weights)], graph.outputs[len(weights) :]
        self._result_types = results
        self._values = {**graph.literals, **graph.captured, **dict(zip(self._weights, weights))}
        self._backward = graph.descendants([self._seed])
        self._riders: dict[int, Rider] = {}
        self._descendants = functools.cache(lambda loop: graph.descendants(graph.nodes[loop].outputs))
        self.stacked: dict[int, Stacked] = {}
        self.held: dict[int, str] = {}
        for position, value in enumerate(self._gradients):
            if stacked := self._find_loop(value):
                self.stacked[position] = stacked
            elif reason := self._why_whole(value):
                self.held[position] = reason

    def forward(self) -> PyTree:
        """What the loss returns."""
        return trees.with_leaves(self._result_types, self._compute(self._results, self._effects(backward=False)))

    def backward(
        self, seed: jax.Array, wanted: Iterable[int], riders: Mapping[int, Rider], *, is_first: bool
    ) -> list[jax.Array]:
        """One backward pass from `seed`, which is 1, with a rider in some loops. Returns the `wanted` gradients."""
        self._values = {value: x for value, x in self._values.items() if value not in self._backward}
        self._values[self._seed], self._riders = seed, dict(riders)
        effects = self._effects(backward=True) if is_first else []
        return self._compute([self._gradients[position] for position in wanted], [*riders, *effects])

    def _effects(self, *, backward: bool) -> list[int]:
        """The positions of one pass's nodes that must run even if nothing needs their results."""
        effectful = {i: node for i, node in enumerate(self._graph.nodes) if node.effectful}
        return [i for i, node in effectful.items() if any(x in self._backward for x in node.inputs) == backward]

    def _compute(self, wanted: Sequence[int], nodes: Iterable[int] = ()) -> list[jax.Array]:
        graph, values = self._graph, self._values
        # A loop asks for its own inputs, since it may need only a layer of each at a time.
        for position in graph.needed(wanted, values, nodes, lambda node: () if node.name == "scan" else node.inputs):
            node = graph.nodes[position]
            if not node.outputs or node.outputs[0] not in values:
                is_loop = node.name == "scan"
                outputs = self._run_loop(position) if is_loop else node.bind([values[value] for value in node.inputs])
                values.update(zip(node.outputs, outputs))
        return [values[value] for value in wanted]

    def _run_loop(self, position: int) -> Sequence[jax.Array]:
        graph, values = self._graph, self._values
        loop, rider = Loop.of(graph, graph.nodes[position]), self._riders.get(position, _NO_RIDER)
        taken = [Slice(value, 0) for value in loop.stacks_in]
        # A transposed or converted stack of weights would be a second copy of them.
        views = [part for part in taken if self._is_view(part)] if loop.node.params["length"] > 1 else []
        if rider is _NO_RIDER and not views:
            return loop.node.bind(self._compute(loop.node.inputs))
        reading = Recipe(graph, taken, {part.value for part in taken if part not in views})
        gradients = [Slice(self._gradients[i], self.stacked[i].axis) for i in rider.gradients]
        giving = Recipe(graph, gradients)
        self._compute([value for value, _ in reading.sources + giving.sources if value not in loop.stacks_out])

        def run(recipe: Recipe, wanted: list[Slice], layer: Layer, own: dict[Slice, jax.Array]) -> list[jax.Array]:
            sources = {part: layer.of(values[part.value], part.axis) for part in recipe.sources if part not in own}
            layers = recipe.run(layer.index, sources | own, graph.literals)
            return [layers[part] for part in wanted]

        def visit(layer: Layer, given: Sequence[jax.Array]) -> tuple[Sequence[jax.Array], PyTree]:
            own = {Slice(value, 0): part for value, part in zip(loop.stacks_out, given)}
            return rider.visit(layer, run(giving, gradients, layer, own))

        inputs = self._compute(loop.constants + loop.carried_in)
        outputs, *results = run_loop(loop, inputs, lambda layer: run(reading, taken, layer, {}), rider.rewritten, visit)
        rider.finish(*results)
        return outputs

    def _is_view(self, stack: Slice) -> bool:
        recipe = Recipe(self._graph, [stack])
        is_copied = bool(recipe.steps) or is_sliced_as_bits(self._graph.avals[stack.value])
        return is_copied and any(value in self._weights for value, _ in recipe.sources)

    def _find_loop(self, gradient: int) -> Stacked | None:
        graph = self._graph
        for axis, size in enumerate(graph.avals[gradient].shape):
            sources = Recipe(graph, [Slice(gradient, axis)]).sources if size > 1 else []
            from_loops = [part for part in sources if self._is_backward_stack(part.value)]
            loops = {graph.producers[value] for value, _ in from_loops}
            if len(loops) == 1 and all(part.axis == 0 for part in from_loops):
                later = self._descendants(loop := loops.pop())
                if not any(part.value in later for part in sources if part not in from_loops):
                    return Stacked(loop, axis)
        return None

    def _is_backward_stack(self, value: int) -> bool:
        node = self._graph.producer(value)
        is_from_loop = node is not None and node.name == "scan" and value in Loop.of(self._graph, node).stacks_out
        return is_from_loop and value in self._backward

    def _why_whole(self, gradient: int) -> str:
        """What keeps the layers of a stacked gradient from coming one by one, or "" if it seems to be no stack."""
        graph, aval = self._graph, self._graph.avals[gradient]

        def inputs(node: fusion.Node) -> list[int]:
            is_end = node.name in _MAKE_GRADIENTS or fusion.holds_loop(node.primitive, node.params)
            return [] if is_end else [value for value in node.inputs if graph.avals[value].size * 2 >= aval.size]

        positions = graph.needed([gradient], (), (), inputs)
        parts = {gradient}.union(*(inputs(graph.nodes[position]) for position in positions))
        if aval.ndim > 1 and any(map(self._is_backward_stack, parts)):
            return "its layers are rearranged, or are used outside their scan too"
        for node in map(graph.nodes.__getitem__, positions if aval.ndim > 2 else ()):
            if node.name == "pad" or (node.name == "scan" and node.params["length"] in aval.shape):
                return "its layers are taken by indexing, and not by scan"
            if node.name != "scan" and fusion.holds_loop(node.primitive, node.params):
                return f"its scan is inside a {node.name}"
        return ""


_NO_RIDER = Rider((), (), lambda layer, gradients: ((), ()), lambda stacks, others: None)
