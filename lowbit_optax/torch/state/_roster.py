"""Keeps each parameter's entry while other tools change the groups."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ...transforms import Config
from .._tensors import shape_so_far
from . import _selection
from ._dicts import Group
from ._options import OPTIONS, Entry, Setting

_SHARED = "(the optimizer's)"


@dataclasses.dataclass
class _Record:
    """A group, its options and names when they were last applied, and what came of them."""

    group: Group
    options: list[object]
    entries: dict[torch.Tensor, Entry]

    def carried(self) -> dict[torch.Tensor, Entry] | None:
        """The entries of the group's present parameters, if each is an old one or has taken the place of some."""
        params = list(dict.fromkeys(self.group["params"]))
        if self.options != _options_of(self.group):
            return None
        if self.entries.keys() >= (present := set(params)):
            return {param: self.entries[param] for param in params}
        gone = [entry for param, entry in self.entries.items() if param not in present]
        if len(params) == len(self.entries):  # as when FSDP2 or a move to another device has replaced each
            return {param: self.entries.get(param) or gone.pop(0) for param in params}
        gone = gone or [entry for entry in self.entries.values() if entry.axes is None]  # more slices of the same
        if not gone:
            return None
        first = gone[0]
        for entry in gone:  # as when DeepSpeed has flattened them
            if (entry.asked, entry.is_stable) != (first.asked, first.is_stable):
                raise ValueError(
                    f"{first.name!r} and {entry.name!r} have become one flat parameter, but their options differ. "
                    "Put them in different parameter groups."
                )
        flat = (first._replace(name=f"{first.name} (flat {i})", axes=None) for i in range(len(params)))
        return {param: self.entries.get(param, entry) for param, entry in zip(params, flat)}


class Roster:
    """The entries of an optimizer's parameters. A group's own options win over the optimizer's.

    Attributes:
        options: The optimizer's.
    """

    def __init__(self, options: Mapping[str, Any], stable: Callable[[], set[torch.Tensor]]) -> None:
        """`stable` gives the weight of every `StableEmbedding`."""
        self.options, self._stable = options, stable
        self._entries: dict[torch.Tensor, Entry] = {}
        self._records: list[_Record] = []
        self._lazy: list[torch.Tensor] = []
        self._seen: list[list[object]] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for record in self._records:
            record.options = _options_of(record.group)

    def __getitem__(self, param: torch.Tensor) -> Entry:
        return self._entries[param]

    def __contains__(self, param: torch.Tensor) -> bool:
        return param in self._entries

    def refresh(self, groups: Sequence[Group]) -> bool:
        """Follows writes to the groups' options and parameters. Returns whether there were any."""
        seen = [[*map(id, group["params"]), *_options_of(group)] for group in groups]
        has_grown = not all(map(is_lazy, self._lazy))
        if seen == self._seen and not has_grown:
            return False
        known = {id(record.group): record for record in self._records}
        found = [known[id(group)].carried() if id(group) in known else None for group in groups]
        if has_grown or any(entries is None for entries in found):
            resolved = list(self._resolve(groups))
            found = [new if old is None or has_grown else old for old, new in zip(found, resolved)]
            known = {}
        # DeepSpeed shows one group at a time, and empties a group between steps, so those records are kept.
        for group, entries in zip(groups, found):
            if entries or id(group) not in known:
                known[id(group)] = _Record(group, _options_of(group), entries or {})
        self._records, self._seen = list(known.values()), seen
        self._entries = {param: entry for entries in found for param, entry in (entries or {}).items()}
        self._lazy = list(filter(is_lazy, self._entries))
        return True

    def _resolve(self, groups: Sequence[Group]) -> Iterator[dict[torch.Tensor, Entry]]:
        by_group = list(named(groups))
        everything = {name: param for params in by_group for name, param in params.items()}
        positions = {name: position for position, name in enumerate(everything)}
        has_names = all(names_of(group) is not None for group in groups)
        applied = {id(record.group) for record in self._records if record.options == _options_of(record.group)}
        # Between passes FSDP swaps a layer's weight for a gathered one, so what was found before still counts.
        stable = self._stable() | {param for param, entry in self._entries.items() if entry.is_stable}
        if not self._seen:  # Later, the tensors that it lists may have been swapped for others.
            _selection.check_objects(self.options.get("full_precision"), everything)
        shared_labels = _selection.labels(self.options.get("bits", Config.bits), everything, has_names)
        shared_exact = _selection.exact(self.options.get("full_precision"), everything, has_names)
        for group, params in zip(groups, by_group):
            own = {name: group[name] for name in OPTIONS if name in group and _token(group[name]) != _SHARED}
            config = Config(**{**self.options, **own})
            if id(group) not in applied:
                _selection.check_objects(own.get("full_precision"), params)
            labels = _selection.labels(own["bits"], params, has_names) if "bits" in own else shared_labels
            exact = (
                _selection.exact(own["full_precision"], params, has_names) if "full_precision" in own else shared_exact
            )
            entries: dict[torch.Tensor, Entry] = {}
            for name, param in params.items():
                asked, axes = Setting.of(config, labels[param], param in exact), len(shape_so_far(param))
                entry = Entry(name, positions[name], axes, asked, param in stable, config.min_size, config.offload)
                entries.setdefault(param, entry)
            yield entries

    def mark_shared(self, group: Group) -> None:
        """Replaces the group's copies of the optimizer's own rules by a word that says so.

        ZeroRedundancyOptimizer puts such copies in every group, takes back what we leave there, and saves it. A module
        would be saved whole and come back as another, and a pattern need not match in each group.
        """
        for name in group.keys() & self.options.keys() & {"bits", "full_precision"}:
            is_width = name == "bits" and not callable(group[name])
            if not is_width and _token(group[name]) == _token(self.options[name]):
                group[name] = _SHARED


def names_of(group: Group) -> Sequence[str] | None:
    """None if it has no names, or if a tool has changed its parameters and left the names as they were."""
    names = group.get("param_names")
    return names if names is not None and len(names) == len(group["params"]) else None


def named(groups: Sequence[Group]) -> Iterator[dict[str, torch.Tensor]]:
    """Each group's parameters by name. A name that was given twice, or not at all, is made of the position."""
    position, seen = 0, set()
    for group in groups:
        params = {}
        for name, param in zip(names_of(group) or [""] * len(group["params"]), group["params"]):
            name = f"{name}#{position}" if not name or name in seen else name
            seen.add(name)
            params[name], position = param, position + 1
        yield params


def _options_of(group: Group) -> list[object]:
    return [list(group.get("param_names", ())), *(_token(group.get(name)) for name in OPTIONS)]


def _token(option: object) -> object:
    """Something to compare an option by. Tensors would compare element by element."""
    if isinstance(option, list | tuple):
        return list(map(_token, option))
    return id(option) if isinstance(option, torch.Tensor) else option
