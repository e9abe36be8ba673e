"""An Optax state for many parameters, shared out among those parameters' states."""

import jax
import torch

from ... import trees
from .._tensors import Spec
from . import _replanned
from ._dicts import State, naming
from ._flat import FlatState


class StateTree:
    """Which parameter's state holds each array of a group's Optax state.

    Attributes:
        followed: For each array, the parameter that it belongs to, or None if it is the whole group's.
        places: For each array, the parameter that holds it and its key there. The first holds the group's.
    """

    def __init__(self, params: dict[str, torch.Tensor], plan: FlatState) -> None:
        self.params, self.plan = params, plan
        self.followed: list[torch.Tensor | None] = []
        self.places: list[tuple[torch.Tensor, str]] = []
        for keys, _ in jax.tree.leaves_with_path(plan.structure.unflatten(range(len(plan.specs)))):
            own = next((key for key in keys if isinstance(key, jax.tree_util.DictKey) and key.key in params), None)
            self.followed.append(None if own is None else params[own.key])
            owner = next(iter(params.values())) if own is None else params[own.key]
            self.places.append((owner, trees.name(tuple(key for key in keys if key is not own))))
        self._specs: dict[torch.Tensor, dict[str, Spec]] = {param: {} for param in params.values()}
        for (owner, key), spec in zip(self.places, plan.specs):
            self._specs[owner][key] = spec

    def replanned(self, states: dict[torch.Tensor, State]) -> list[torch.Tensor] | None:
        """The arrays converted, if they were saved under the same options in other formats."""
        saved = {param: states.get(param, {}) for param in self.params.values()}
        if all(_replanned.formats(saved[param]) == _replanned.formats(specs) for param, specs in self._specs.items()):
            return None
        plain = {}
        for name, param in self.params.items():
            with naming(name):
                if not _replanned.has_options_of(self.plan, name, saved[param]):
                    return None
                plain[param] = _replanned.decoded(saved[param], param)
            if plain[param].keys() != self._specs[param].keys() - _replanned.formats(self._specs[param]):
                return None
        return _replanned.encoded(self.plan, [plain[owner].get(key) for owner, key in self.places])

    def tensors(self, states: dict[torch.Tensor, State]) -> list[torch.Tensor]:
        """The arrays of the Optax state, once each parameter's state is seen to have just those."""
        for name, param in self.params.items():
            state, specs = states.get(param, {}), self._specs[param]
            with naming(name):
                if specs and not state:
                    raise ValueError("It has none, and its group has. Add what you unfreeze with add_param_group.")
                if differing := state.keys() ^ specs.keys():
                    key = min(differing)
                    raise ValueError(f"{key!r} is {'missing' if key in specs else 'not kept by this optimizer'}.")
                for key, spec in specs.items():
                    spec.check(state[key], repr(key))
        return [states[owner][key] for owner, key in self.places]
