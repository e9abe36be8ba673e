"""Trees of parameters and of state, which read the same under plain JAX, linen, NNX and Equinox."""

from ._boxes import is_box, is_named_array, rebox, unbox
from ._labels import Labels, Name, labels_of, relabel
from ._paths import ROOT, boxes, by_name, entries, join, name, with_boxes, with_leaves
from ._types import Array, KeyPath, PyTree, Shaped

__all__ = [
    "ROOT",
    "Array",
    "KeyPath",
    "Labels",
    "Name",
    "PyTree",
    "Shaped",
    "boxes",
    "by_name",
    "entries",
    "is_box",
    "is_named_array",
    "join",
    "labels_of",
    "name",
    "rebox",
    "relabel",
    "unbox",
    "with_boxes",
    "with_leaves",
]
