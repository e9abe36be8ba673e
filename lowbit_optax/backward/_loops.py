"""Runs a model's `scan` again, with more work in its body."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from ..fusion import Graph, Node
from ..trees import PyTree


class Loop(NamedTuple):
    """The values of a `scan` node, by their parts in it."""

    node: Node
    constants: tuple[int, ...]
    carried_in: tuple[int, ...]
    stacks_in: tuple[int, ...]
    carried_out: tuple[int, ...]
    stacks_out: tuple[int, ...]

    @classmethod
    def of(cls, graph: Graph, node: Node) -> "Loop":
        # Each release of JAX names the parts in its own way, but in all a stack has one more axis than its layers.
        body = node.params["jaxpr"]
        first = sum(graph.avals[value].ndim == aval.ndim for value, aval in zip(node.inputs, body.in_avals))
        carried = sum(graph.avals[value].ndim == aval.ndim for value, aval in zip(node.outputs, body.out_avals))
        inputs = node.inputs[: first - carried], node.inputs[first - carried : first], node.inputs[first:]
        return cls(node, *inputs, node.outputs[:carried], node.outputs[carried:])


class Stack(NamedTuple):
    array: jax.Array
    axis: int


class Layer:
    """One turn of a loop."""

    def __init__(self, index: jax.Array, rewritten: Sequence[Stack], current: Sequence[jax.Array]) -> None:
        self.index = index
        # A stack that the loop rewrites is read from the loop's own copy, or XLA would have to keep both.
        self._parts = {
            (id(stack.array), stack.axis): self._slice(array, stack.axis) for stack, array in zip(rewritten, current)
        }
        # Left to fuse a read into its users, XLA may put it after the write, and copy the stack to make that right.
        on_device = {key: x for key, x in self._parts.items() if jax.typeof(x).memory_space != jax.memory.Space.Host}
        self._parts.update(zip(on_device, lax.optimization_barrier(list(on_device.values()))))

    def of(self, array: jax.Array, axis: int | None) -> jax.Array:
        """This layer of a stack along `axis`, or with None all of it."""
        if axis is None:
            return array
        return self._parts[id(array), axis] if (id(array), axis) in self._parts else self._slice(array, axis)

    def _slice(self, array: jax.Array, axis: int) -> jax.Array:
        return lax.dynamic_slice_in_dim(array, self.index, 1, axis, allow_negative_indices=False)


def run_loop(
    loop: Loop,
    inputs: Sequence[jax.Array],
    read: Callable[[Layer], Sequence[jax.Array]],
    rewritten: Sequence[Stack],
    visit: Callable[[Layer, Sequence[jax.Array]], tuple[Sequence[jax.Array], PyTree]],
) -> tuple[list[jax.Array], list[jax.Array], PyTree]:
    """The loop's own outputs, the `rewritten` stacks as they end, and the rest of what `visit` gave, stacked.

    Args:
        loop: The loop.
        inputs: Its constants, then what it carries.
        read: Gives a layer of each stack that it takes.
        rewritten: The stacks to write over, a layer at a time.
        visit: From a layer of each stack that the loop gives, makes the new layers of those, and any other results.
    """
    params, constants = loop.node.params, inputs[: len(loop.constants)]

    def turn(carry: PyTree, index: jax.Array) -> PyTree:
        carried, stacks = carry
        layer = Layer(index, rewritten, stacks)
        results = core.jaxpr_as_fun(params["jaxpr"])(*constants, *carried, *(x[0] for x in read(layer)))
        carried, given = results[: len(carried)], results[len(carried) :]
        parts, others = visit(layer, [jnp.expand_dims(x, 0) for x in given])
        stacks = [
            lax.dynamic_update_slice_in_dim(array, part, index, stack.axis, allow_negative_indices=False)
            for stack, array, part in zip(rewritten, stacks, parts)
        ]
        return (carried, stacks), (given, others)

    start = list(inputs[len(constants) :]), [stack.array for stack in rewritten]
    indices = jnp.arange(params["length"], dtype=jnp.int32)
    (carried, stacks), (given, others) = lax.scan(
        turn, start, indices, reverse=params["reverse"], unroll=params["unroll"]
    )
    return [*carried, *given], stacks, others
