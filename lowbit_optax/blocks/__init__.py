"""What every back end is given: a block program, and the arrays to run it on."""

from ._layout import Layout
from ._pieces import MOST_PIECES, in_pieces, run_lengths
from ._program import (
    ELEMENTWISE,
    FOLDED_ROWS,
    REDUCTIONS,
    TRANSCENDENTAL,
    Kind,
    Leaf,
    Op,
    Port,
    Program,
    UnsupportedError,
    apply,
    identity,
)
from ._rows import BackEnd, without_rows
from ._scalars import hoist_scalars
from ._starts import block_starts

__all__ = [
    "ELEMENTWISE",
    "FOLDED_ROWS",
    "MOST_PIECES",
    "REDUCTIONS",
    "TRANSCENDENTAL",
    "BackEnd",
    "Kind",
    "Layout",
    "Leaf",
    "Op",
    "Port",
    "Program",
    "UnsupportedError",
    "apply",
    "block_starts",
    "hoist_scalars",
    "identity",
    "in_pieces",
    "run_lengths",
    "without_rows",
]
