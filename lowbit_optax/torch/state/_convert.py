"""Makes a parameter's stored state from values of any origin, a piece at a time."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from .. import launch
from .._tensors import real, whole
from ._dicts import State
from ._keys import COUNTS, DITHER, STEP, is_residual
from ._options import Entry
from ._packed import Packed
from ._placement import placed
from ._recipe import Store, first_dither_step
from ._shown import moments_of, residuals_of, values_of
from ._values import Rows, Values, pieces, residual_unit


def fitted(state: State, store: Store, param: torch.Tensor, entry: Entry) -> dict[str, torch.Tensor] | None:
    """The stored state in the store's order, if its arrays are the store's. Its counts may be of any type."""
    if state.keys() - COUNTS != store.specs.keys() - COUNTS:
        return None
    misfits = {key for key, spec in store.specs.items() if not spec.fits(_real(state.get(key)))}
    if misfits.difference(COUNTS):
        return None
    if misfits:
        given = values_of({key: state[key] for key in COUNTS if key in state}, param).counts
        state = state | {key: x for key, x in _counts(given, store, param, entry).items() if key in misfits}
    return {key: state[key] for key in store.specs}


def holding(values: Values, store: Store, param: torch.Tensor, entry: Entry) -> dict[str, torch.Tensor]:
    """The state that holds `values`. What they lack is as it would be at the start."""
    draft = _Draft(store, param, entry)
    for rows in draft.pieces:
        draft.fill(rows, values.part(rows))
    return draft.finish(values.counts)


def beside_moments(values: Values, store: Store, param: torch.Tensor, entry: Entry) -> dict[str, torch.Tensor]:
    """The counts and the residual of that state."""
    state = _counts(values.counts, store, param, entry)
    if residuals_of(store.specs):
        state |= residuals_of(holding(Values({}, {}, values.residual), store, param, entry))
    return state


def stepped_from(
    values: Values, store: Store, param: torch.Tensor, entry: Entry, gradient: torch.Tensor, numbers: Sequence[float]
) -> dict[str, torch.Tensor]:
    """Steps the parameter from `values` as they are, and returns its new state. Rounding them first would add error."""
    draft = _Draft(store, param, entry)
    is_divisible = store.recipe.elementwise and not isinstance(param, DTensor)
    for rows in draft.pieces if is_divisible else [...]:
        weight, slope = (param, gradient) if rows is ... else (param[rows], gradient[rows])
        exact = store.recipe.store(weight, store.setting._replace(exact=True))
        state = holding(values.part(rows), exact, weight, entry)
        launch.run([exact.job([weight, *state.values(), slope], numbers)])
        draft.fill(rows, new := values_of(state, weight))
    return draft.finish(new.counts)


class _Draft:
    """A new state that is being filled. A DTensor's is whole until it is finished."""

    def __init__(self, store: Store, param: torch.Tensor, entry: Entry) -> None:
        self._store, self._param, self._entry = store, param, entry
        self._state = {key: whole(x) for key, x in store.initial(param, entry).items()}
        self._packed = Packed.of(moments_of(self._state)) if store.is_coded else None
        is_divisible = not isinstance(param, DTensor) and (not self._packed or self._packed.is_divisible)
        self.pieces = pieces(store.shape, store.setting.block_size) if is_divisible else [...]

    def fill(self, rows: Rows, values: Values) -> None:
        """`values` are those of these rows alone."""
        arrays = {name: read(...) for name, read in values.moments.items() if name in self._store.moments}
        if self._packed and arrays:
            part = self._packed.part(rows)
            arrays |= {name: torch.zeros(part.shape, device="cpu") for name in part.storages.keys() - arrays.keys()}
            part.write(arrays, _dither_step(values.counts, self._entry))
        else:
            for name, array in arrays.items():
                real(self._state[name])[rows] = array
        for key in filter(is_residual, self._state):
            if values.residual:
                self._state[key][rows] = self._as_residual(values.residual(...), rows, self._state[key].dtype)

    def finish(self, counts: Mapping[str, int]) -> dict[str, torch.Tensor]:
        state = self._state
        if isinstance(self._param, DTensor):
            state = {key: placed(x, self._param, self._entry.offload) for key, x in state.items()}
        return state | _counts(counts, self._store, self._param, self._entry)

    def _as_residual(self, residual: torch.Tensor, rows: Rows, dtype: torch.dtype) -> torch.Tensor:
        if dtype.is_floating_point:
            return residual
        most, unit = torch.iinfo(dtype).max, residual_unit(whole(self._param.detach())[rows])
        return (residual.cpu() / unit).round().clamp(-most, most)


def _counts(given: Mapping[str, int], store: Store, param: torch.Tensor, entry: Entry) -> dict[str, torch.Tensor]:
    counts = {key: given.get(key, given.get(STEP, 0)) for key in COUNTS} | {DITHER: _dither_step(given, entry)}
    bits = {key: torch.from_numpy(np.array(x, np.uint32).view(np.int32)) for key, x in counts.items()}
    return {key: placed(x, param, entry.offload) for key, x in bits.items() if key in store.specs}


def _dither_step(counts: Mapping[str, int], entry: Entry) -> int:
    return counts.get(DITHER, first_dither_step(entry) + counts.get(STEP, 0))


def _real(value: object) -> object:
    return real(value) if isinstance(value, torch.Tensor) else value
