"""What every back end is given: a block program, and the arrays to run it on."""

from ._layout import Layout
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

__all__ = [
    "ELEMENTWISE",
    "FOLDED_ROWS",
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
    "hoist_scalars",
    "identity",
    "without_rows",
]
