"""One parameter of a named optimizer: its state made ready for a step, saved, and loaded."""

import copy
import dataclasses
import functools
import math
from collections.abc import Collection, Sequence

import torch
from torch.distributed.tensor import DTensor

from .. import launch, peers
from .._tensors import local
from ..state import (
    DITHER,
    STEP,
    Entry,
    GroupRecipe,
    State,
    Store,
    Values,
    asked_for,
    beside_moments,
    count,
    decoded,
    first_dither_step,
    fitted,
    has_floats,
    holding,
    is_coded,
    is_ours,
    moments_of,
    pieces,
    placed,
    read_all,
    replace,
    residuals_of,
    shown,
    stepped_from,
    stored,
    this_process,
    values_of,
    view,
)

_READ_THE_COUNT = ("exp_avg_sq", "sum")  # Rules without these need to know only that they have stepped.
_MARGIN, _EPS = 4, 1e-8  # on the ratio that a single gradient gives, and beside a second moment that stays zero


def own_part(state: State, moments: Collection[str]) -> State:
    return {key: value for key, value in state.items() if is_ours(key, moments)}


@dataclasses.dataclass(frozen=True)
class Keeper:
    """Looks after one parameter's state, by its options and its group's rule.

    Attributes:
        moments: The names of all those that the optimizer may keep, under any hyperparameters.
        kind: The name of the optimizer's class.
    """

    param: torch.Tensor
    entry: Entry
    recipe: GroupRecipe
    moments: Collection[str]
    kind: str

    @functools.cached_property
    def store(self) -> Store:
        return self.recipe.store(self.param, self.entry.setting(self.param))

    def prepare(self, state: State) -> list[torch.Tensor] | Values:
        """The tensors for a step, which `state` shows from now on. If codes do not hold the moments, their values."""
        own = own_part(state, self.moments)
        if not own:
            ready = self.store.initial(self.param, self.entry)
        elif (held := stored(own)) is None or self._is_in_floats(held):
            values = values_of(own, self.param)
            if self.store.is_coded:
                return values
            ready = self._holding(values)
        else:  # They do not fit if the group asks for other formats now.
            ready = fitted(held, self.store, self.param, self.entry) or self._holding(values_of(own, self.param))
            if not is_coded(own) and held.keys() == ready.keys() and all(x is held[key] for key, x in ready.items()):
                return list(ready.values())
        replace(state, own, shown(ready, self.param))
        return list(ready.values())

    def is_unsettled(self, values: Values, state: State, betas: Sequence[float]) -> bool:
        """Whether a write has left a first moment far above the root of the second, as no gradients could.

        Their ratio is what is stored, and one such element would coarsen its whole block. It fades within a few steps.
        """
        if not (has_floats(own_part(state, self.moments)) and values.moments.keys() >= {"exp_avg", "exp_avg_sq"}):
            return False
        first, second = values.moments["exp_avg"], values.moments["exp_avg_sq"]
        limit = _MARGIN * max((1 - float(betas[0])) / math.sqrt(1 - float(betas[1])), 1)
        for rows in pieces(self.store.shape):
            if (first(rows).abs().cpu() > limit * (second(rows).sqrt().cpu() + _EPS)).any():
                return True
        return False

    def step_in_float32(self, state: State, gradient: torch.Tensor, numbers: Sequence[float]) -> None:
        """Steps, and leaves the moments unquantized."""
        exact = dataclasses.replace(self, entry=self.entry._replace(asked=self.entry.asked._replace(exact=True)))
        tensors = exact.prepare(state)
        assert not isinstance(tensors, Values)
        launch.run([exact.store.job([self.param, *tensors, gradient], numbers)])

    def step_from(self, values: Values, state: State, gradient: torch.Tensor, numbers: Sequence[float]) -> None:
        """Steps from the values as they are, and quantizes the new moments."""
        new = stepped_from(values, self.store, self.param, self.entry, gradient.to_dense(), numbers)
        replace(state, own_part(state, self.moments), shown(new, self.param))

    def saved(self, own: State) -> State:
        """Its codes and scales. One that has never been stepped has its first, which distributed checkpoints expect."""
        held = stored(own) if own else self.store.initial(self.param, self.entry)
        if held is None or self._is_in_floats(held) or DITHER not in held:
            return self._holding(values_of(own, self.param))
        return dict(held)

    def dequantized(self, own: State, *, for_torch: bool) -> State:
        """Its state under torch's keys, with an element of each array for each weight.

        Unless it is `for_torch`, it keeps the count of a rule whose namesake has none, and the rounding residual.
        """
        own = shown(own or self.store.initial(self.param, self.entry), self.param)
        state = {name: _copy(decoded(x)) for name, x in moments_of(own).items()}
        if STEP in own and not (for_torch and list(state) == ["momentum_buffer"]):
            state[STEP] = torch.tensor(count(STEP, own[STEP]), dtype=torch.float32, device="cpu")
        if not for_torch and (residual := values_of(residuals_of(own), self.param).residual):
            state[peers.COMPENSATION] = read_all(residual, self.store.shape, torch.device("cpu"))
        return state

    def loaded(self, saved: State, convert: bool) -> State:
        """Its state from a saved one of ours or of a peer's, which shares no memory with that."""
        if DITHER in saved:
            state = self._ours(saved, convert)
            return {} if self._is_initial(state) else shown(state, self.param)
        saved = peers.plain(saved)
        difference = peers.other_rule(saved, has_trust_ratio=not self.recipe.elementwise)
        if difference and not convert:
            raise ValueError(
                f"It would go on with other steps: {difference}. "
                "To take its moments all the same, use load_state_dict(state_dict, convert=True)."
            )
        if not saved:
            return {}
        if not (peers.has_codes(saved) and self.store.is_coded):
            return shown(self._holding(self._values(saved)), self.param)
        # The first step reads the peer's own codes. Rounding them to ours before it would add our error to theirs.
        values = self._values(copy.deepcopy(saved))
        views = {name: view(name, this_process(x, self.param), self.param) for name, x in values.moments.items()}
        return beside_moments(values, self.store, self.param, self.entry) | views

    def _ours(self, saved: State, convert: bool) -> State:
        values = self._values(saved)
        theirs, ours = asked_for(saved), asked_for(self.store.specs)
        if theirs != ours and not convert:
            raise ValueError(
                f"It has {sorted(theirs - ours)} where this optimizer's options give {sorted(ours - theirs)}. "
                "To convert it, use load_state_dict(state_dict, convert=True)."
            )
        if ready := fitted(values.counts | saved, self.store, self.param, self.entry):
            return {key: placed(x, self.param, self.entry.offload) for key, x in ready.items()}
        return self._holding(values)

    def _holding(self, values: Values) -> State:
        return holding(values, self.store, self.param, self.entry)

    def _values(self, saved: State) -> Values:
        """The values in a saved state, which must have just the moments that the store keeps."""
        values, kept = peers.read(saved, self.param, self.store.moments), self.store.moments
        if values.moments.keys() != set(kept):
            raise ValueError(f"It has {sorted(values.moments)}, but {self.kind} keeps {sorted(kept)}.")
        if STEP not in values.counts and set(kept).intersection(_READ_THE_COUNT):
            raise ValueError(f"{STEP!r} is missing.")
        return dataclasses.replace(values, counts={STEP: 1} | values.counts)

    def _is_in_floats(self, held: State) -> bool:
        return self.store.is_coded and not is_coded(held)

    def _is_initial(self, state: State) -> bool:
        """A parameter that had never been stepped goes on without state."""
        if int(state[DITHER]) != first_dither_step(self.entry):
            return False
        initial = self.store.initial(self.param, self.entry)
        return all(torch.equal(local(x), local(initial[key])) for key, x in state.items())


def _copy(moment: torch.Tensor) -> torch.Tensor:
    """torch.optim loads tensors without copying them. It goes to the host, since all of them might not fit on a GPU."""
    return moment.clone() if isinstance(moment, DTensor) else moment.to("cpu", copy=True)
