"""Finds, in the state of a running job, what each array of a new state carries on from.

Arrays are matched by their paths in plain Optax's state. `optax.masked` and `optax.partition` add to those paths, and
come and go as layers are frozen and unfrozen, so their part is matched apart from the rest.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax
import numpy as np

from .. import trees
from ..trees import Array, PyTree
from ._handover import is_ours
from ._state import Moment, is_quantized, read_groups

DITHER, RESIDUALS = "(dither)", "(residuals)"  # In paths, for what plain Optax does not have.
_WRAPPER = re.compile(r"(?<![^/])(?:inner_states/[^/]+/)?inner_state/")


class Entry(NamedTuple):
    """An array of plain Optax's state, or one that ours adds.

    Attributes:
        path: Its path in plain Optax's state.
        array: As stored, which for a quantized moment is the codes.
        moment: How it is stored, with `group`, if it is a moment of ours.
        is_extra: Whether it is a residual or a dither's step, which either state may do without.
    """

    path: str
    array: Array
    moment: Moment | None = None
    group: tuple[Moment, ...] = ()
    is_extra: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.moment.storage.shape if self.moment else np.shape(self.array)

    @property
    def scope(self) -> str:
        """The path of the innermost mask around it, which has a step count of its own."""
        return self.path[: max((match.end() for match in _WRAPPER.finditer(self.path)), default=0)]

    @property
    def unmasked(self) -> str:
        return _WRAPPER.sub("", self.path)


def list_entries(state: PyTree, prefix: str = trees.ROOT) -> Iterator[Entry]:
    """All of `state` but the scales, which belong to its moments."""
    for keys, node in jax.tree.leaves_with_path(trees.unbox(state), is_leaf=is_ours):
        path = trees.join(prefix, trees.name(keys))
        if not is_ours(node):
            yield Entry(path, node)
            continue
        for name, array in trees.by_name({DITHER: node.dither_step, RESIDUALS: node.residuals}).items():
            yield Entry(trees.join(path, name), array, is_extra=True)
        if is_quantized(node):
            stored = {trees.join(path, m.place): (m, tuple(group)) for group in read_groups(node) for m in group}
            for entry in list_entries(node.inner, path):
                yield Entry(entry.path, entry.array, *stored[entry.path]) if entry.path in stored else entry


def match(new: list[Entry], old: list[Entry], params: Collection[str]) -> dict[str, Entry]:
    """By path, the old entry for each new one that has one. The others are of parameters that had no state."""
    owners = {entry.path: _owner(entry, params) for entry in [*old, *new]}
    by_scope = {(entry.scope, entry.unmasked): entry for entry in old}
    scopes_of: dict[str, list[str]] = {}
    for entry in old:
        scopes_of.setdefault(entry.unmasked, []).append(entry.scope)
    # Each mask draws on the old one of its name, and then on those that held its parameters.
    donors = {entry.scope: dict.fromkeys([entry.scope]) for entry in new}
    for entry in new:
        if owners[entry.path] and not entry.is_extra:
            donors[entry.scope] |= dict.fromkeys(scopes_of.get(entry.unmasked, ()))
    found = {}
    for entry in new:
        scopes = list(donors[entry.scope])
        if entry.is_extra and not entry.scope:  # `quantize` may have moved from inside a mask to around it.
            scopes += scopes_of.get(entry.unmasked, [])
        scope = next((scope for scope in scopes if (scope, entry.unmasked) in by_scope), None)
        if scope is not None:
            found[entry.path] = by_scope[scope, entry.unmasked]
            _check_shape(entry, found[entry.path], may_grow=bool(owners[entry.path]))
    _check_rest([x for x in new if not x.is_extra], [x for x in old if not x.is_extra], found, owners)
    return found


def _owner(entry: Entry, params: Collection[str]) -> str | None:
    """The parameter whose state it is."""
    parts = entry.path.split("/")
    tails = [entry.moment.path] if entry.moment else ["/".join(parts[cut:]) for cut in range(len(parts))]
    return next((path for path in [*tails, *[trees.ROOT] * bool(entry.shape)] if path in params), None)


def _check_shape(new: Entry, old: Entry, *, may_grow: bool) -> None:
    changes = [after - before for after, before in zip(new.shape, old.shape) if after != before]
    if len(new.shape) != len(old.shape) or (changes and not (may_grow and len(changes) == 1 and changes[0] > 0)):
        raise ValueError(
            f"The state to import has shape {old.shape} at {old.path!r}, where tx needs {new.shape}. "
            "A parameter may grow along one axis, but not change its shape in any other way."
        )


def _check_rest(new: list[Entry], old: list[Entry], found: dict[str, Entry], owners: dict[str, str | None]) -> None:
    """Whatever has no match must be explained by a parameter that has come or gone."""
    carried = {owners[entry.path] for entry in new if entry.path in found}
    going_on = {"", *(entry.scope for entry in new if entry.path in found)}
    had_state = {owners[entry.path] for entry in old}
    is_empty = not any(entry.shape for entry in old)
    for entry in new:
        owner = owners[entry.path]
        if entry.path not in found and (owner in had_state or is_empty if owner else entry.scope in going_on):
            raise ValueError(
                f"The state to import has no {entry.path!r}. It must come from the optimizer that tx wraps."
            )

    wanted, has_state = {entry.unmasked for entry in new}, {owners[entry.path] for entry in new}
    drawn_on = {"", *(entry.scope for entry in found.values())}
    trees_of_params = tuple({x.unmasked.removesuffix(owner) for x in new if (owner := owners[x.path])} - {""})
    added = sorted(filter(None, has_state - carried))
    for entry in (entry for entry in old if entry.unmasked not in wanted):
        owner = owners[entry.path]
        if owner is None and entry.unmasked.startswith(trees_of_params):
            if added:
                raise ValueError(
                    f"The state to import has {entry.path!r}, which belongs to no parameter, and nothing for "
                    f"{added[0]!r}. If that is a new name, rename it in the state too. If one layer replaces the "
                    "other, import twice: first with parameters that have neither."
                )
        elif owner in has_state if owner else entry.scope in drawn_on:
            raise ValueError(
                f"The state to import has no use in tx for its {entry.path!r}. "
                "It must come from the optimizer that tx wraps."
            )
