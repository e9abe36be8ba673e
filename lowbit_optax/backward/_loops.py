"""Runs a model's `scan` again, with more work in its body."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend import core
from jax.typing import ArrayLike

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

    @property
    def is_on_host(self) -> bool:
        return jax.typeof(self.array).memory_space == jax.memory.Space.Host

    def to_bits(self, array: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(array, jnp.uint16) if is_sliced_as_bits(jax.typeof(self.array)) else array

    def from_bits(self, bits: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(bits, jnp.bfloat16) if is_sliced_as_bits(jax.typeof(self.array)) else bits

    def read(self, bits: jax.Array, index: ArrayLike) -> jax.Array:
        return lax.dynamic_slice_in_dim(bits, index, 1, self.axis, allow_negative_indices=False)

    def write(self, bits: jax.Array, part: jax.Array, index: ArrayLike) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(bits, part, index, self.axis, allow_negative_indices=False)


def is_sliced_as_bits(aval: ShapedArray) -> bool:
    """To take or replace a layer of bfloat16, XLA's CPU compiler would convert the whole stack to float32."""
    return aval.dtype == jnp.bfloat16 and aval.memory_space != jax.memory.Space.Host


class Layer:
    """One turn of a loop."""

    def __init__(self, index: jax.Array, rewritten: Sequence[Stack], current: Sequence[jax.Array]) -> None:
        self.index = index
        # A stack that the loop rewrites is read from the loop's own copy, or XLA would have to keep both.
        self._bits = {(id(stack.array), stack.axis): bits for stack, bits in zip(rewritten, current)}

    def of(self, array: jax.Array, axis: int | None) -> jax.Array:
        """This layer of a stack along `axis`, or with None all of it."""
        if axis is None:
            return array
        stack, bits = Stack(array, axis), self._bits.get((id(array), axis))
        return stack.from_bits(stack.read(stack.to_bits(array) if bits is None else bits, self.index))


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
    first, last = np.int32(0), np.int32(params["length"] - 1)
    first, last = (last, first) if params["reverse"] else (first, last)
    # A layer is written in the next turn, before any read. If a read could come after the write that it must not see,
    # XLA would copy the whole stack in every turn. Host memory has to be written at once, and only kernels read it.
    delayed = [i for i, stack in enumerate(rewritten) if not stack.is_on_host]

    def write(stacks: Sequence[jax.Array], parts: dict[int, jax.Array], index: ArrayLike) -> list[jax.Array]:
        return [rewritten[i].write(bits, parts[i], index) if i in parts else bits for i, bits in enumerate(stacks)]

    def turn(carry: PyTree, index: jax.Array) -> PyTree:
        carried, stacks, waiting, previous = carry
        stacks = write(stacks, waiting, previous)
        layer = Layer(index, rewritten, stacks)
        results = core.jaxpr_as_fun(params["jaxpr"])(*constants, *carried, *(x[0] for x in read(layer)))
        carried, given = results[: len(carried)], results[len(carried) :]
        new, others = visit(layer, [jnp.expand_dims(x, 0) for x in given])
        parts = {i: stack.to_bits(part) for i, (stack, part) in enumerate(zip(rewritten, new))}
        waiting = {i: parts.pop(i) for i in delayed}
        return (carried, write(stacks, parts, index), waiting, index), (given, others)

    stacks = [stack.to_bits(stack.array) for stack in rewritten]
    start = list(inputs[len(constants) :]), stacks, {i: rewritten[i].read(stacks[i], first) for i in delayed}, first
    indices = jnp.arange(params["length"], dtype=jnp.int32)
    (carried, stacks, waiting, _), (given, others) = lax.scan(
        turn, start, indices, reverse=params["reverse"], unroll=params["unroll"]
    )
    finished = [stack.from_bits(bits) for stack, bits in zip(rewritten, write(stacks, waiting, last))]
    return [*carried, *given], finished, others
