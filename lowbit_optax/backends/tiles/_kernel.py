"""A kernel: straight-line code for one tile of consecutive blocks, run once for each tile."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

from ...blocks import Layout, Op, Port, Program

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


class Edges(NamedTuple):
    """What a kernel must allow for at the ends of leaves and rows.

    Attributes:
        padded: Whether a leaf's last tile may lack blocks.
        ragged: Whether a row may end in a short block.
        straddles: Whether a short block's halves may not end where its quarters do, so that two threads share a byte.
    """

    padded: bool
    ragged: bool
    straddles: bool

    @classmethod
    def of(cls, program: Program, tile: Tile, layouts: Sequence[Layout]) -> "Edges":
        return cls(
            any(layout.rows * layout.blocks_per_row % tile.blocks for layout in layouts),
            any(layout.tail for layout in layouts),
            program.parts == 4 and any(layout.tail % 4 in (1, 2) for layout in layouts),
        )

    def samples(self, program: Program, tile: Tile, count: int) -> tuple[Layout, ...]:
        """One or two small leaves that take just this kernel, and span several of its tiles."""
        tail = self.ragged * tile.vector * program.parts % program.block
        if self.ragged and tile.vector == 1:
            tail = program.block // 8 * 4 + (1 if self.straddles else 3)
        shapes = [(tile.blocks + self.padded, 2 * program.block + tail), (tile.blocks, program.block + tail)]
        return tuple(Layout(shape, 1, program.block) for shape in shapes[:count])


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


class Prefetch(NamedTuple):
    """Brings into the cache what some loads would read in a later tile.

    Attributes:
        ahead: How many blocks later that is.
        margin: Only a tile that begins more than this many blocks from the end of its leaf does it.
    """

    ahead: int
    margin: int

    def distance(self, load: Op) -> int:
        """In bytes, from the load's own address."""
        return self.ahead * load.value.stride * load.dtype.itemsize


class Kernel(NamedTuple):
    """One launch.

    Its operations are a block program's, but for these differences:

    - Values are of kind BLOCK or ELEMENT, and an elementwise operation's arguments have its kind: "widen" broadcasts.
    - "block" counts the blocks of the whole launch, and "lane" the columns of a value, as uint32.
    - "load" and "store" have an Access as their value. A masked load gives anything.
    - "prefetch" has loads as its arguments, and a Prefetch as its value. Only a kernel for one leaf at a time has it.
    - "clamp" holds its first argument between its second and the negative of that.
    - "finite_if" is its first argument if that is finite and its second is above its third, and otherwise zero.
    - "high_half" is the bfloat16 with the high bits of an int32.
    - "byte_plus" converts a uint8 and adds the number that is its value.
    - "with_neighbours" converts a uint8, and may add the bits of others in the same vector.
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

    def prefetching(self, prefetch: Prefetch) -> int:
        """How many of the first tiles prefetch."""
        return max(self.tiles - prefetch.margin // self.tile.blocks - 2, 0)
