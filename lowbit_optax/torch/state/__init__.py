"""One parameter's state: its options, its keys and its conversions."""

from ._dicts import Group, State, naming, saved_parts
from ._flat import FlatState
from ._options import OPTIONS, Entry, check_names, named, resolve
from ._placement import placed
from ._recipe import Recipe, Store
from ._repeat import Repeat, Stepped, can_repeat
from ._saved import COUNTS, DITHER, RESIDUAL, STEP, Values, asked_for, read, residual_unit
from ._tree import StateTree

__all__ = [
    "COUNTS",
    "DITHER",
    "OPTIONS",
    "RESIDUAL",
    "STEP",
    "Entry",
    "FlatState",
    "Group",
    "Recipe",
    "Repeat",
    "State",
    "StateTree",
    "Stepped",
    "Store",
    "Values",
    "asked_for",
    "can_repeat",
    "check_names",
    "named",
    "naming",
    "placed",
    "read",
    "residual_unit",
    "resolve",
    "saved_parts",
]
