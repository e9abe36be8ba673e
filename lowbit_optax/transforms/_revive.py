"""Reads the nested dicts that a checkpoint library gives when it has no target to restore into."""

from collections.abc import Mapping
from typing import Any

import jax

from .. import trees
from ..trees import PyTree
from ._handover import is_ours
from ._rounding import RoundWeightsState
from ._state import QuantizedState

_KINDS = {frozenset(kind._fields): kind for kind in (QuantizedState, RoundWeightsState)}


def revive(saved: PyTree, template: PyTree) -> PyTree:
    """`saved` with our states in place of their dicts, and in the structure of `template` if it has the same paths."""
    if not isinstance(saved, Mapping | list) or any(map(is_ours, jax.tree.leaves(saved, is_leaf=is_ours))):
        return saved
    if any(trees.is_box(node) for _, node in trees.entries(template)):
        saved = jax.tree.map(lambda node: node["value"] if _was_box(node) else node, saved, is_leaf=_was_box)
    # Whole paths are compared first, since they stay the same when keys are joined at slashes and split again.
    if (arrays := trees.by_name(saved)).keys() == (blank := trees.by_name(template)).keys():
        return trees.with_leaves(template, map(arrays.get, blank))
    return jax.tree.map(lambda x: kind(**x) if (kind := _kind(x)) else x, saved, is_leaf=lambda x: bool(_kind(x)))


def _kind(node: PyTree) -> Any:
    return _KINDS.get(frozenset(node)) if isinstance(node, Mapping) else None


def _was_box(node: PyTree) -> bool:
    return isinstance(node, Mapping) and node.keys() == {"value"} and hasattr(node["value"], "shape")
