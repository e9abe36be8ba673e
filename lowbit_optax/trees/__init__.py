"""Trees of parameters and of state, which read the same under plain JAX, linen, NNX and Equinox."""

from ._boxes import is_box, rebox, unbox
from ._paths import ROOT, by_name, entries, join, name, with_leaves
from ._types import Array, KeyPath, PyTree, Shaped

__all__ = [
    "ROOT",
    "Array",
    "KeyPath",
    "PyTree",
    "Shaped",
    "by_name",
    "entries",
    "is_box",
    "join",
    "name",
    "rebox",
    "unbox",
    "with_leaves",
]
