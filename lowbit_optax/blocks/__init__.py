"""What every back end is given: a block program, and the arrays to run it on."""

from ._layout import Layout
from ._program import ELEMENTWISE, REDUCTIONS, Kind, Leaf, Op, Port, Program, UnsupportedError, apply, identity

__all__ = [
    "ELEMENTWISE",
    "REDUCTIONS",
    "Kind",
    "Layout",
    "Leaf",
    "Op",
    "Port",
    "Program",
    "UnsupportedError",
    "apply",
    "identity",
]
