"""Between a parameter's state as it is stored, and as `optimizer.state` shows it.

Stored, it has codes and scales under keys that spell out their formats. Shown, it has views under torch's keys.
"""

import dataclasses
import functools

import torch
from torch.distributed.tensor import DTensor

from .._tensors import Spec, from_local, local, real_shape, split_like, whole
from ._dicts import State
from ._keys import COUNTS, DITHER, is_coded, is_residual
from ._packed import Packed
from ._placement import block_within_shards
from ._values import Reader, Values, count, floats, residual_unit
from ._views import MomentView, Source


def moments_of(state: State) -> State:
    """Of our own entries, those that hold the moments."""
    return {key: x for key, x in state.items() if key not in COUNTS and not is_residual(key)}


def residuals_of(state: State) -> State:
    return {key: x for key, x in state.items() if is_residual(key)}


def shown(state: State, param: torch.Tensor) -> State:
    """Our own entries with views in place of any codes and scales. Nothing is copied."""
    moments = moments_of(state)
    if not is_coded(moments):
        return dict(state)
    packed = Packed.of(moments)
    if packed.shape != param.shape:
        raise ValueError(f"It was made for shape {packed.shape}, not {tuple(param.shape)}.")
    views = {name: view(name, _local_reader(packed, name, param), param, packed) for name in packed.storages}
    return {key: x for key, x in state.items() if key not in moments} | views


def view(name: str, read: Reader, param: torch.Tensor, packed: Packed | None = None) -> torch.Tensor:
    """The tensor to show for a moment of which `read` gives this process's part."""
    return from_local(MomentView(Source(name, tuple(local(param).shape), param.device, read, packed)), param)


def this_process(read: Reader, param: torch.Tensor) -> Reader:
    """From a reader of the whole of a parameter's moment to one of the part that is here."""
    if not isinstance(param, DTensor):
        return read
    return lambda rows: local(split_like(read(...), param))[rows]


def stored(state: State) -> State | None:
    """Our own entries with codes and scales in place of views, or None if the codes no longer hold the moments."""
    moments = moments_of(state)
    sources = {key: source for key, x in moments.items() if (source := _source(x))}
    if not sources:
        return state
    packed = next(iter(sources.values())).packed
    if not packed or not moments.keys() == sources.keys() == packed.storages.keys():
        return None
    if not all(source.name == key and _is_same(source.packed, packed) for key, source in sources.items()):
        return None
    for source in sources.values():
        if source.packed is not packed:
            source.packed, source.decode = packed, functools.partial(packed.read, source.name)
    return {key: x for key, x in state.items() if key not in moments} | packed.tensors


def has_floats(state: State) -> bool:
    """Whether any moment among our own entries is held in float32, as one that has been written is."""
    sources = map(_source, moments_of(state).values())
    return any(source is None or source.written is not None for source in sources)


def replace(state: State, old: State, new: State) -> None:
    """Swaps our own entries of `state`. Views of the old moments, which a caller may hold, go on to show the new."""
    for key, value in old.items():
        source, next_source = _source(value), _source(new.get(key))
        if source and next_source and (source.shape, source.device) == (next_source.shape, next_source.device):
            source.become(next_source)
            new = new | {key: value}
        elif key not in new:
            del state[key]
    state.update(new)


def values_of(state: State, param: torch.Tensor) -> Values:
    """What our own entries stand for, stored or shown. Reading a DTensor's gathers it."""
    shape = real_shape(param)
    counts = {key: _dither(x) if key == DITHER else count(key, x) for key, x in state.items() if key in COUNTS}
    residuals = [_residual(key, x, param) for key, x in residuals_of(state).items()]
    moments = {}
    for name, moment in moments_of(shown(state, param)).items():
        source = _source(moment)
        read = floats(name, moment, shape)
        moments[name] = source.read if source and not isinstance(moment, DTensor) else read
    return Values(counts, moments, residuals[0] if residuals else None)


def decoded(value: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor or DTensor in place of a view."""
    part = local(value) if isinstance(value, torch.Tensor) else value
    return from_local(part.decoded(), value) if isinstance(part, MomentView) else value


def _source(value: object) -> Source | None:
    part = local(value) if isinstance(value, torch.Tensor) else None
    return part.source if isinstance(part, MomentView) and not part.path else None


def _is_same(packed: Packed | None, other: Packed) -> bool:
    """Moments that were copied one by one each have a copy of all the codes."""
    if packed is other or packed is None:
        return packed is other
    if packed.tensors.keys() != other.tensors.keys():
        return False
    return all(torch.equal(x, other.tensors[key].to(x.device)) for key, x in packed.tensors.items())


def _local_reader(packed: Packed, name: str, param: torch.Tensor) -> Reader:
    if not isinstance(param, DTensor):
        return functools.partial(packed.read, name)
    is_split_alike = all(getattr(x, "placements", None) == param.placements for x in packed.tensors.values())
    if is_split_alike and packed.is_divisible and block_within_shards(param, packed.block) == packed.block:
        shard = dataclasses.replace(packed.map(local), shape=tuple(local(param).shape))
        return functools.partial(shard.read, name)
    return this_process(lambda rows: packed.map(whole).read(name, rows), param)


def _dither(value: object) -> int:
    """It wraps around, and may read as negative."""
    is_tensor = isinstance(value, torch.Tensor) and value.numel() == 1
    return int(value) % 2**32 if is_tensor else count(DITHER, value)  # type: ignore[call-overload]


def _residual(key: str, tensor: torch.Tensor, param: torch.Tensor) -> Reader:
    dtype = getattr(torch, key.rpartition("dtype=")[2], None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{key!r} names no type.")
    if dtype.is_floating_point:
        return floats(key, tensor, real_shape(param))
    Spec.of_type(real_shape(param), dtype).check(tensor, repr(key))
    return lambda rows: whole(tensor)[rows].cpu() * residual_unit(whole(param.detach())[rows])
