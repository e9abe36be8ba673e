"""How a tile learns which leaf it is in, and that leaf's size: from constants, or from a table in memory."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...blocks import Kind, Layout
from ._builder import KernelBuilder, Value
from ._kernel import Tile


class Extent(NamedTuple):
    """A leaf's size. The fields are numbers, or a kernel's values that hold them.

    Attributes:
        first: The number of its first block in the launch.
        blocks: How many blocks it has.
        per_row: How many of them each row has.
        lack: How many elements shorter a row's last block is than a full one.
    """

    first: Value | int
    blocks: Value | int
    per_row: Value | int
    lack: Value | int

    @classmethod
    def of(cls, layout: Layout, first: int) -> "Extent":
        return cls(first, layout.rows * layout.blocks_per_row, layout.blocks_per_row, -layout.columns % layout.block)


# The position among the launch's of the leaf that a block is in, and that leaf's size.
Found = tuple[Value | int, Extent]


def among(builder: KernelBuilder, block: Value, tile: Tile, layouts: Sequence[Layout]) -> Found:
    """Finds the leaf among those that the kernel is compiled for."""
    firsts = [0, *itertools.accumulate(tile.count(layout) * tile.blocks for layout in layouts[:-1])]
    reached = [block >= first for first in firsts[1:]]

    def select(numbers: Sequence[int]) -> Value | int:
        chosen: Value | int = numbers[0]
        for is_reached, (before, number) in zip(reached, itertools.pairwise(numbers)):
            if number != before:
                chosen = builder.where(is_reached, number, chosen)
        return chosen

    return select(range(len(layouts))), Extent(*map(select, zip(*map(Extent.of, layouts, firsts))))


def in_table(builder: KernelBuilder, block: Value, tile: Tile) -> Found:
    """Reads the leaf's size from the first columns of the tile's row."""
    columns = range(len(Extent._fields))
    return 0, Extent(*(builder.emit("column", [], np.uint32, Kind.BLOCK, i) for i in columns))
