"""Kernels that read their leaves' sizes and addresses from a table, so that one compilation serves every shape.

The table is an array of 64-bit words. A leaf's row has its `Extent`, then a word for each input and each output that
overwrites none. That word is the array's address or, for a SCALAR input, the value itself. A launch also has an index
in the table, whose entry `tile >> shift` is the position of that tile's row.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...blocks import Layout, Op, Port, Program
from ._kernel import Edges, Tile
from ._leaves import Extent, in_table
from ._lower import lower

FIRST_PORT = len(Extent._fields)
_INDEX_SIZE = 1024  # A longer index wastes fewer tiles at the end of each leaf.


class TableKernel(NamedTuple):
    """As `Kernel`. Each Access names a column in place of buffers, and the operation "column" reads one as uint32."""

    tile: Tile
    ops: tuple[Op, ...]


class Grid(NamedTuple):
    """How a launch's tiles are shared out.

    Attributes:
        tiles: How many there are. Each leaf's are rounded up to a multiple of `2**shift`.
        owners: For each entry of the index, the position of its leaf among the launch's.
        extents: The first words of each leaf's row.
    """

    tiles: int
    shift: int
    owners: np.ndarray
    extents: list[Extent]

    @classmethod
    def of(cls, tile: Tile, layouts: Sequence[Layout]) -> "Grid":
        counts = list(map(tile.count, layouts))
        shift = (sum(counts) // max(_INDEX_SIZE, 16 * len(layouts))).bit_length()
        entries = [-(-count >> shift) for count in counts]
        firsts = [(entry << shift) * tile.blocks for entry in itertools.accumulate(entries, initial=0)]
        owners = np.repeat(np.arange(len(layouts)), entries)
        return cls(sum(entries) << shift, shift, owners, list(map(Extent.of, layouts, firsts)))


def fresh_outputs(program: Program) -> list[int]:
    """The outputs that have a column of their own."""
    return [i for i in range(len(program.outputs)) if i not in dict(program.aliases).values()]


def column_ports(program: Program) -> list[Port]:
    """The port of each column from FIRST_PORT on."""
    return [*program.inputs, *(program.outputs[i] for i in fresh_outputs(program))]


def output_columns(program: Program) -> list[int]:
    """Each output's column, counted from FIRST_PORT."""
    columns = {output: source for source, output in program.aliases}
    columns |= {output: len(program.inputs) + i for i, output in enumerate(fresh_outputs(program))}
    return [columns[i] for i in range(len(program.outputs))]


def table_kernel(program: Program, tile: Tile, edges: Edges) -> TableKernel:
    inputs = [(FIRST_PORT + i,) for i in range(len(program.inputs))]
    outputs = [(FIRST_PORT + i,) for i in output_columns(program)]
    return TableKernel(tile, lower(program, tile, edges, in_table, inputs, outputs))
