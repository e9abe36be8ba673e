"""A kernel: straight-line code for one tile of consecutive blocks, run once for each tile."""

import math
from typing import NamedTuple

import jax

from ..blocks import Layout, Op, Port

THREADS = 128  # To a tile: one warpgroup.


class Tile(NamedTuple):
    """The shape of a kernel's values, and how threads share them.

    Attributes:
        lanes: Threads that share a block. They are in one warp, so a reduction needs no shared memory.
        vector: Neighbouring elements that a thread moves at once.
        width: Columns of an ELEMENT value, a multiple of `lanes * vector`. A block takes one such value or several.
    """

    lanes: int
    vector: int
    width: int

    @property
    def blocks(self) -> int:
        """Rows of an ELEMENT value, and the length of a BLOCK value."""
        return THREADS // self.lanes

    @property
    def in_bytes(self) -> bool:
        """Whether a thread's bytes come four to a register, where one instruction can mask or shift them all."""
        return self.vector % 4 == 0

    def count(self, layout: Layout) -> int:
        """How many tiles a leaf takes. Each leaf starts a new one."""
        return -(-layout.rows * layout.blocks_per_row // self.blocks)


class Buffer(NamedTuple):
    """One leaf's array for one port, flattened."""

    port: Port
    layout: Layout

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((math.prod(self.port.shape(self.layout)),), self.port.dtype)


class Access(NamedTuple):
    """Where a "load" or "store" goes.

    Its arguments are `leaf, block, row, gap, offset, mask`, and for a store the value. Where `mask` holds it touches
    `buffers[leaf]` at `block * stride - row * gap + offset`, which takes 64 bits. `offset` and `mask` have the
    operation's kind and the others are BLOCK values. A vector's elements are adjacent, aligned and masked alike.
    """

    buffers: tuple[int, ...]
    stride: int


class Kernel(NamedTuple):
    """One launch.

    Its operations are a block program's, but for these differences:

    - Values are of kind BLOCK or ELEMENT, and an elementwise operation's arguments have its kind: "widen" broadcasts.
    - "block" counts the blocks of the whole launch, and "lane" the columns of a value, as uint32.
    - "load" and "store" have an Access as their value. A masked load gives anything.
    - "prefetch" is a load that only brings its memory into the cache.
    - "clamp" holds its first argument between its second and the negative of that.
    - Masks and shifts may be on uint8.
    - "barrier" waits until the tile's threads have made their earlier loads and stores.
    - There is no "not", and nothing converts to or from bool.

    Attributes:
        tiles: How many times the operations run.
        operands: The first so many buffers are the launch's operands. The others start undefined.
        results: The buffers that the launch returns. One that is an operand is written in place.
    """

    tile: Tile
    tiles: int
    buffers: tuple[Buffer, ...]
    operands: int
    results: tuple[int, ...]
    ops: tuple[Op, ...]
