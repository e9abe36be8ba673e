"""Loads and stores for Pallas's interpreter, which does not run PTX.

A tile's blocks lie together in each array. The tile reads that span, works on the copy, and writes the span back.
The interpreter reports a race if two spans overlap, and an access outside the span gives a wrong result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from ..backends.tiles import Access, Buffer, Kernel
from ..blocks import Kind, Op


class Spans:
    """The memory of tile `number`."""

    def __init__(self, kernel: Kernel, refs: Sequence[Any], number: jax.Array) -> None:
        self._kernel, self._refs, self._number = kernel, refs, number
        self._copies: dict[Access, tuple[jax.Array, jax.Array]] = {}
        self._written: dict[Access, None] = {}

    def access(self, op: Op, _leaf: jax.Array, *args: jax.Array) -> jax.Array | None:
        """The kernel operation "load" or "store"."""
        block, row, gap, offset, mask, *value = args
        access = op.value
        size = max(self._kernel.tile.blocks * access.stride, 1)

        def read(ref: Any, start: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
            return start, jnp.pad(ref[pl.ds(start, length)], (0, size - length))

        start, copy = self._copies.get(access) or self._with_span(access, read)
        index = lax.broadcast_in_dim(block * np.uint32(access.stride) - row * gap, offset.shape, (0,)) + offset
        index = jnp.where(mask, index - start.astype(np.uint32), np.uint32(size))
        if value:
            self._copies[access], self._written[access] = (start, copy.at[index].set(value[0], mode="drop")), None
            return None
        self._copies[access] = start, copy
        return copy.at[index].get(mode="fill")

    def write_back(self) -> None:
        def write(copy: jax.Array, ref: Any, start: jax.Array, length: int) -> None:
            ref[pl.ds(start, length)] = copy[:length]

        for access in self._written:
            self._with_span(access, functools.partial(write, self._copies[access][1]))

    def _with_span(self, access: Access, function: Callable[[Any, jax.Array, int], Any]) -> Any:
        """Calls `function(ref, start, length)`. A slice's length is static, so there is a branch for each."""
        tile, first = self._kernel.tile, 0
        branches: list[Callable[[], Any]] = []
        chosen = jnp.int32(0)
        for index in access.buffers:
            buffer, number = self._kernel.buffers[index], self._number - first
            start, length = self._span(buffer, access.stride, number)
            _, lengths = self._span(buffer, access.stride, np.arange(tile.count(buffer.layout)))
            for static in np.unique(lengths).tolist():
                chosen = jnp.where((number >= 0) & (length == static), np.int32(len(branches)), chosen)
                branches.append(functools.partial(function, self._refs[index], start, static))
            first += tile.count(buffer.layout)
        return lax.switch(chosen, branches)

    def _span(self, buffer: Buffer, stride: int, number: Any) -> tuple[Any, Any]:
        """The start and the length of the span of a leaf's tile `number`."""
        layout, blocks = buffer.layout, self._kernel.tile.blocks
        if buffer.port.kind == Kind.SCALAR:
            return number * 0, 1

        def edge(number: Any) -> Any:
            row, column = divmod((number * blocks).clip(max=layout.rows * layout.blocks_per_row), layout.blocks_per_row)
            return row * (buffer.type.size // layout.rows) + column * stride

        return edge(number), edge(number + 1) - edge(number)
