"""One parameter's state under a named optimizer: its keys, its conversions, and its step."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
import torch
from torch.distributed.tensor import DTensor

from ... import trees
from ...formats import EXACT
from ...formats.whole import WHOLE
from ...transforms import dequantize, import_state, read_moments
from .._tensors import Spec, jax_dtype, local, split_axes, to_jax, to_torch, whole
from ..launch import Job, on_host
from ._flat import FlatState
from ._options import Entry, Setting
from ._placement import placed
from ._saved import DITHER, RESIDUAL, STEP, Values, moment_keys, residual_from_float

_PATH = "weight"
_LEAST_BLOCK = 8
_TRITON_ON = {None: ("cuda",), "triton": ("cuda", "cpu")}


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """All that is fixed about a group's rule, from one step to the next.

    Attributes:
        build: From the numbers that may change, and the options, to the transformation.
        planned: Plain numbers to choose the formats by.
        names: torch's name for each field of Optax's state.
        elementwise: Whether a shard of a parameter can be stepped without the others.
    """

    build: Callable[[Sequence[Any], dict[str, Any]], optax.GradientTransformation]
    planned: Sequence[float]
    names: Mapping[str, str]
    elementwise: bool

    def store(self, param: torch.Tensor, setting: Setting) -> "Store":
        if isinstance(param, DTensor) and self.steps_shards(setting):
            setting = _within_shards(setting, param)
        return _store(self, setting, param.shape, param.dtype)

    def steps_shards(self, setting: Setting) -> bool:
        widths = [width for _, width in setting.bits] if isinstance(setting.bits, tuple) else [setting.bits]
        return self.elementwise and (setting.exact or WHOLE.keys().isdisjoint(widths))


class Store:
    """How the state of parameters of one shape and type is kept.

    Attributes:
        specs: The tensors of one parameter's state, by key, in the order of Optax's tree.
        moments: The names of those that have an element for each weight.
    """

    def __init__(self, recipe: Recipe, setting: Setting, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.recipe, self.setting = recipe, setting
        weights = {_PATH: Spec(shape, dtype, jax_dtype(dtype))}
        with on_host():
            tx = self._build(recipe.planned, "")
        self.plan = FlatState(tx, self._build, weights, _TRITON_ON.get(setting.implementation, ()))
        positions = self.plan.structure.unflatten(range(len(self.plan.specs)))
        places = trees.by_name(positions.inner)
        self._names = {place: self._name(place.removesuffix(f"/{_PATH}")) for place in places}
        self.moments = [name for place, name in self._names.items() if place.endswith(f"/{_PATH}")]
        keys = {positions.dither_step: DITHER} | {position: self._names[place] for place, position in places.items()}
        for moment in read_moments(positions).get(_PATH, ()):
            if moment.storage.format != EXACT.name:
                storage = moment.storage._replace(over=moment.storage.over and self._name(moment.storage.over))
                keys.update(zip(moment.arrays, moment_keys(self._name(moment.name), storage)))
        keys |= {group[_PATH]: f"{RESIDUAL} {mode}" for mode, group in positions.residuals.items() if group}
        self.specs = {keys[position]: spec for position, spec in enumerate(self.plan.specs)}
        self.shapes_and_types = [(spec.shape, spec.dtype) for spec in self.plan.specs]

    def initial(self, param: torch.Tensor, entry: Entry) -> dict[str, torch.Tensor]:
        state = dict(zip(self.specs, self.plan.initial({_PATH: param}, [param] * len(self.specs), entry.offload)))
        # Parameters of one shape share a kernel and its salt, so their dithers differ by where their counts begin.
        state[DITHER].fill_(zlib.crc32(str(entry.position).encode()) >> 1)
        return state

    def holding(self, values: Values, param: torch.Tensor, entry: Entry) -> dict[str, torch.Tensor]:
        """The state that holds `values`. What they lack is as it would be at the start."""
        state = self.initial(param, entry)
        with on_host():
            weights = {_PATH: jnp.zeros(param.shape, jax_dtype(param.dtype))}
            plain = dequantize(self.plan.tx.init(weights))
            arrays = trees.by_name(plain)
            for place, name in self._names.items():
                if (source := name if name in self.moments else STEP) in values:
                    arrays[place] = to_jax(values[source])
            new = import_state(self.plan.tx, trees.with_leaves(plain, arrays.values()), weights)
            tensors = list(map(to_torch, jax.tree.leaves(new)))
        for (key, spec), held in zip(self.specs.items(), tensors):
            if key == DITHER:
                tensor = values.get(DITHER)
            elif key.startswith(RESIDUAL):
                tensor = residual_from_float(values[RESIDUAL], spec, whole(param)) if RESIDUAL in values else None
            else:
                tensor = held
            if tensor is not None:
                state[key] = placed(tensor, param, entry.offload)
        return state

    def job(self, tensors: list[torch.Tensor], numbers: Sequence[float]) -> Job:
        """The step of a parameter, its state and its gradient, which are `tensors` in that order."""
        param, plan = tensors[0], self.plan
        is_shard = isinstance(param, DTensor) and (self.recipe.steps_shards(self.setting) or not split_axes(param))
        if is_shard:
            tensors = list(map(local, tensors))
            shape = tuple(max(size, 1) for size in tensors[0].shape)
            plan = _store(self.recipe, self.setting, shape, param.dtype).plan
        routine = plan.routine((tensors[-1].dtype,), len(numbers), param.device)
        if is_shard:
            # A process whose shard is empty steps a stand-in, so that its counts keep up with the others'.
            tensors = [x if x.numel() else x.new_zeros(spec.shape) for x, spec in zip(tensors, routine.specs)]
            for tensor, spec in zip(tensors, routine.specs):
                spec.check(tensor, f"A shard of the state of a {tuple(param.shape)} parameter")
        return Job.of(routine, tensors, numbers)

    def _name(self, path: str) -> str:
        field = path.rpartition("/")[2]
        return self.recipe.names.get(field, field)

    def _build(self, numbers: Any, platform: str) -> optax.GradientTransformation:
        setting = self.setting
        options = {
            "bits": setting.label,
            "full_precision": setting.exact,
            "min_size": 0,
            "block_size": setting.block_size,
            "weight_rounding": setting.weight_rounding,
            # Naming the back end sends float32 state through it too, where it is stepped in place.
            "implementation": setting.implementation or ("cpu" if platform == "cpu" else None),
        }
        return self.recipe.build(numbers, options)


@functools.lru_cache(maxsize=4096)
def _store(recipe: Recipe, setting: Setting, shape: Sequence[int], dtype: torch.dtype) -> Store:
    return Store(recipe, setting, tuple(shape), dtype)


def _within_shards(setting: Setting, param: DTensor) -> Setting:
    """The setting with blocks small enough that none crosses from one shard to the next, or else with no blocks.

    Codes and scales then split as the parameter does, and a checkpoint can be loaded by another number of processes.
    """
    if setting.exact or not (ways := split_axes(param)):
        return setting
    axis = max(ways)
    row = math.prod(param.shape[axis + 1 :])
    for block in range(setting.block_size, 0, -_LEAST_BLOCK):
        if block <= row or (0 < axis == param.ndim - 1 and param.shape[axis] % (ways[axis] * block) == 0):
            return setting._replace(block_size=block)
    return setting._replace(exact=True)
