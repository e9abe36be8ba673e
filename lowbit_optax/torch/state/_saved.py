"""The keys of one parameter's state, and the float32 values that they stand for."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from ... import transforms
from ...blocks import Layout
from ...formats import EXACT
from ...transforms import Config, Moment, Storage, decode
from .._tensors import Spec, jax_dtype, to_jax, to_torch, whole
from ..launch import on_host

DITHER, STEP, RESIDUAL = "dither_step", "step", "residual"
COUNTS = (DITHER, STEP, "slow_step")
_SCALES = re.compile(r" scales\d+$")

# Whole tensors on the CPU, by torch's names: float32 moments, int32 counts, and what rounding took from the weights.
Values = dict[str, torch.Tensor]


def moment_keys(name: str, storage: Storage) -> Iterator[str]:
    """The key of a moment's codes, then those of its scales. They spell out the format, so none is misread."""
    key = f"{name} {storage._replace(why='').key}"
    return itertools.chain([key], (f"{key} scales{i}" for i in itertools.count()))


def asked_for(keys: Iterable[str]) -> set[str]:
    """The options that the keys of a state show, apart from the formats that the decay rates chose."""
    return {re.sub(r" (format|over)=\S+", "", key) for key in keys if not _SCALES.search(key) and key not in COUNTS}


@on_host()
def read(state: Mapping[str, Any], weight: torch.Tensor) -> Values:
    """The values in a state of ours."""
    shape, values, moments = tuple(weight.shape), {}, []
    left = dict(state)

    def take(key: str, spec: Spec) -> torch.Tensor:
        if key not in left:
            raise ValueError(f"{key!r} is missing.")
        spec.check(left[key], repr(key))
        return whole(left.pop(key)).detach().cpu()

    for key in itertools.filterfalse(_SCALES.search, state):
        name, _, description = key.partition(" ")
        if name in COUNTS:
            values[name] = take(key, Spec.of(torch.zeros((), dtype=torch.int32)))
        elif name == RESIDUAL:
            dtype = getattr(torch, description.rpartition("dtype=")[2], None)
            if not isinstance(dtype, torch.dtype):
                raise ValueError(f"{key!r} names no type.")
            residual = take(key, Spec(shape, dtype, jax_dtype(dtype)))
            values[name] = residual.float() * (1 if dtype.is_floating_point else residual_unit(whole(weight)))
        elif not description:
            values[name] = take(key, Spec(shape, torch.float32, jax_dtype(torch.float32)))
        else:
            moments.append(Moment(name, "weight", Storage.parse(description, name), []))
    if names := {moment.name for moment in moments}:
        layout = Layout.of(shape, max(moment.storage.block for moment in moments) or Config.block_size)
        for moment in moments:
            if moment.storage.shape != shape:
                raise ValueError(f"{moment.name} was made for shape {moment.storage.shape}, not {shape}.")
            specs = zip(moment_keys(moment.name, moment.storage), map(Spec.of, moment.storage.types(layout)))
            moment.arrays.extend(to_jax(take(key, spec), spec.in_jax) for key, spec in specs)
        if missing := (partners := {moment.storage.over for moment in moments} - {""}) - {*values, *names}:
            raise ValueError(f"{missing.pop()!r} is missing.")
        exact = Storage(EXACT.name, "32", shape)
        decoded = decode(moments + [Moment(x, "weight", exact, [to_jax(values[x])]) for x in partners - names])
        values |= {moment.name: to_torch(decoded[moment.place]) for moment in moments}
    if left:
        raise ValueError(f"{next(iter(left))!r} belongs to no moment.")
    return values


def residual_unit(weight: torch.Tensor) -> torch.Tensor:
    """What one level of a one-byte residual is worth beside each weight."""
    with on_host():
        return to_torch(transforms.residual_unit(to_jax(weight.float().cpu()), jax_dtype(weight.dtype)))


def residual_from_float(residual: torch.Tensor, spec: Spec, weight: torch.Tensor) -> torch.Tensor:
    if not spec.dtype.is_floating_point:
        most = torch.iinfo(spec.dtype).max
        residual = (residual / residual_unit(weight)).round().clamp(-most, most)
    return residual.to(spec.dtype)
