"""An Optax state for many parameters, shared out among those parameters' states."""

import re
from collections.abc import Mapping, MutableMapping, Sequence

import jax
import torch

from ... import trees
from .._tensors import Spec
from . import _replanned
from ._dicts import State, naming
from ._flat import FlatState

_KEY = re.compile(r"(\d+|inner|scales|residuals)/|dither_step$")
States = Mapping[torch.Tensor, State]


def is_of_tree(key: object) -> bool:
    """False for what a wrapper or a user has added to a parameter's state."""
    return isinstance(key, str) and bool(_KEY.match(key))


def tree_part(state: State | None) -> State:
    return {key: x for key, x in (state or {}).items() if is_of_tree(key)}


class StateTree:
    """Which parameter's state holds each array of the Optax state of some groups.

    What belongs to no one parameter, such as a count, is in the state of each group's first.

    Attributes:
        followed: For each array, the parameter that it belongs to, or None.
        owners: For each array, the first parameter that holds it.
    """

    def __init__(self, groups: Sequence[dict[str, torch.Tensor]], flat: FlatState) -> None:
        self.params = {name: param for group in groups for name, param in group.items()}
        self.flat, self._heads = flat, [next(iter(group.values())) for group in groups]
        self.followed: list[torch.Tensor | None] = []
        self._keys: list[str] = []
        self._specs: dict[torch.Tensor, dict[str, Spec]] = {param: {} for param in self.params.values()}
        for (keys, _), spec in zip(jax.tree.leaves_with_path(flat.positions), flat.specs):
            own = next((x for x in keys if isinstance(x, jax.tree_util.DictKey) and x.key in self.params), None)
            self.followed.append(None if own is None else self.params[own.key])
            self._keys.append(trees.name(tuple(key for key in keys if key is not own)))
            for holder in self._holders(self.followed[-1]):
                self._specs[holder][self._keys[-1]] = spec
        self.owners = [self._holders(param)[0] for param in self.followed]

    def is_shared_in(self, states: States) -> bool:
        """Whether the groups agree on all that they would share."""
        first, *others = (states.get(head, {}) for head in self._heads)
        for param, key, spec in zip(self.followed, self._keys, self.flat.specs):
            for other in others if param is None else ():
                ours, theirs = first.get(key), other.get(key)
                if not (spec.fits(ours) and spec.fits(theirs) and _are_equal(first[key], other[key])):
                    return False
        return True

    def store(self, tensors: Sequence[torch.Tensor], states: MutableMapping[torch.Tensor, State]) -> None:
        for param, key, tensor in zip(self.followed, self._keys, tensors):
            for holder in self._holders(param):
                states.setdefault(holder, {})[key] = tensor

    def tensors(self, states: States) -> list[torch.Tensor]:
        """The arrays of the Optax state, once each parameter's state is seen to have just those."""
        for name, param in self.params.items():
            state, specs = tree_part(states.get(param)), self._specs[param]
            with naming(name):
                if specs and not state:
                    raise ValueError("It has none, and its group has. Add what you unfreeze with add_param_group.")
                if missing := specs.keys() - state.keys():
                    raise ValueError(f"{min(missing)!r} is missing.")
                if strays := state.keys() - specs.keys():
                    raise ValueError(f"{min(strays)!r} is not kept by this optimizer.")
                for key, spec in specs.items():
                    spec.check(state[key], repr(key))
        return [states[owner][key] for owner, key in zip(self.owners, self._keys)]

    def converted(self, states: States, *, from_any_options: bool) -> list[torch.Tensor] | None:
        """The arrays in this tree's formats, if they were saved in others and can be converted."""
        saved = {param: tree_part(states.get(param)) for param in self.params.values()}
        if all(_replanned.formats(saved[param]) == _replanned.formats(specs) for param, specs in self._specs.items()):
            return None
        plain = {}
        for name, param in self.params.items():
            with naming(name):
                if not (from_any_options or _replanned.has_options_of(self.flat, name, saved[param])):
                    return None
                plain[param] = _replanned.decoded(saved[param])
            if plain[param].keys() != self._specs[param].keys() - _replanned.formats(self._specs[param]):
                return None
        return _replanned.encoded(self.flat, [plain[owner].get(key) for owner, key in zip(self.owners, self._keys)])

    def _holders(self, param: torch.Tensor | None) -> list[torch.Tensor]:
        return self._heads if param is None else [param]


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first is second or torch.allclose(first, second.to(first.device), rtol=0, atol=0, equal_nan=True)
