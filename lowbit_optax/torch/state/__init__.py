"""The parameters' state: its options, its keys, its views and its conversions."""

from ._accumulator import CompactSum, PlainSum
from ._convert import beside_moments, fitted, holding, stepped_from
from ._dicts import Group, State, naming, saved_parts
from ._flat import FlatState
from ._keys import DITHER, MOMENTS, NON_NEGATIVE, SLOW_STEP, STEP, asked_for, is_coded, is_ours
from ._options import BY_TYPE, OPTIONS, Entry
from ._placement import copied, placed
from ._recipe import GroupRecipe, Store, first_dither_step
from ._repeat import Repeat, Stepped, can_repeat
from ._roster import Roster, named, names_of
from ._shown import decoded, has_floats, moments_of, replace, residuals_of, shown, stored, this_process, values_of, view
from ._sparse import can_step_rows, step_rows
from ._tree import StateTree, is_of_tree, tree_part
from ._values import Reader, Rows, Values, count, floats, pieces, read_all, residual_unit

__all__ = [
    "BY_TYPE",
    "DITHER",
    "MOMENTS",
    "NON_NEGATIVE",
    "OPTIONS",
    "SLOW_STEP",
    "STEP",
    "CompactSum",
    "Entry",
    "FlatState",
    "Group",
    "GroupRecipe",
    "PlainSum",
    "Reader",
    "Repeat",
    "Roster",
    "Rows",
    "State",
    "StateTree",
    "Stepped",
    "Store",
    "Values",
    "asked_for",
    "beside_moments",
    "can_repeat",
    "can_step_rows",
    "copied",
    "count",
    "decoded",
    "first_dither_step",
    "fitted",
    "floats",
    "has_floats",
    "holding",
    "is_coded",
    "is_of_tree",
    "is_ours",
    "moments_of",
    "named",
    "names_of",
    "naming",
    "pieces",
    "placed",
    "read_all",
    "replace",
    "residual_unit",
    "residuals_of",
    "saved_parts",
    "shown",
    "step_rows",
    "stepped_from",
    "stored",
    "this_process",
    "tree_part",
    "values_of",
    "view",
]
