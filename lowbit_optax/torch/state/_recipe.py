"""How a named optimizer stores and steps one parameter."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence

import jax
import optax
import torch
from jax.typing import ArrayLike
from torch.distributed.tensor import DTensor

from ... import trees
from ...blocks import Layout
from ...formats import EXACT
from ...formats.whole import WHOLE
from ...transforms import Options, read_moments
from .._tensors import Spec, local, real, real_shape, split_axes
from ..launch import Job, Launcher, Routine, in_cpu_kernels, in_triton, on_host
from ._flat import FlatState
from ._keys import DITHER, RESIDUAL, is_coded, moment_keys
from ._options import Entry, Setting
from ._packed import PATH
from ._placement import block_within_shards, filled

# For each `implementation` and kind of device, what runs a step's kernels.
LAUNCHERS: dict[tuple[str | None, str], Launcher] = {
    (None, "cpu"): in_cpu_kernels,
    (None, "cuda"): in_triton,
    ("cpu", "cpu"): in_cpu_kernels,
    ("triton", "cpu"): in_triton,
    ("triton", "cuda"): in_triton,
}


def launcher_for(implementation: str | None, device: torch.device) -> Launcher | None:
    return LAUNCHERS.get((implementation, device.type))


@dataclasses.dataclass(frozen=True, eq=False)
class GroupRecipe:
    """All that is fixed about a group's rule, from one step to the next.

    Attributes:
        build: From the numbers that may change, and the options, to the transformation.
        planned: Plain numbers to choose the formats by.
        names: torch's name for each field of Optax's state.
        elementwise: Whether a part of a parameter can be stepped without the rest.
    """

    build: Callable[[Sequence[ArrayLike], Options], optax.GradientTransformation]
    planned: Sequence[float]
    names: Mapping[str, str]
    elementwise: bool

    def store(self, param: torch.Tensor, setting: Setting) -> "Store":
        if isinstance(param, DTensor) and self.steps_parts(setting) and not setting.exact:
            block = block_within_shards(param, setting.block_size)
            setting = setting._replace(block_size=block) if block else setting._replace(exact=True)
        return _store(self, setting, real_shape(param), param.dtype.to_real())

    def steps_parts(self, setting: Setting) -> bool:
        """Whether a shard, or some rows, can be stepped alone."""
        return self.elementwise and (setting.exact or WHOLE.keys().isdisjoint(setting.widths))


class Store:
    """How the state of parameters of one shape and type is kept. A complex number counts as two real ones.

    Attributes:
        specs: The tensors of one parameter's state, by key, in the order of Optax's tree.
        moments: torch's names for the arrays that have an element for each weight.
        is_coded: Whether any of those is quantized.
    """

    def __init__(self, recipe: GroupRecipe, setting: Setting, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.recipe, self.setting, self.shape, self.dtype = recipe, setting, shape, dtype
        # A trace takes a tenth of a second, so one of a model shape serves all the shapes that it can.
        model_shape = (3, 2 * setting.block_size)  # Its codes of each width and its scales all differ in shape.
        is_alike = recipe.steps_parts(setting) and math.prod(shape) > 1 and shape != model_shape
        self._model: Store = self.of_shape(model_shape) if is_alike else self
        self._routines: dict[tuple[torch.dtype, int, torch.device], Routine] = {}
        places = trees.by_name(self._model.flat.positions.inner)
        self.moments = [self._name(place) for place in places if place.endswith(f"/{PATH}")]
        keys = self._keys()
        self.specs = {keys[position]: spec for position, spec in enumerate(self._resized(self._model.flat.specs))}
        self.is_coded = is_coded(self.specs)

    @functools.cached_property
    def flat(self) -> FlatState:
        with on_host():
            tx = self._build(self.recipe.planned, "")
        launcher = functools.partial(launcher_for, self.setting.implementation)
        return FlatState(tx, self._build, {PATH: Spec.of_type(self.shape, self.dtype)}, launcher)

    def of_shape(self, shape: Sequence[int]) -> "Store":
        return _store(self.recipe, self.setting, tuple(shape), self.dtype)

    def initial(self, param: torch.Tensor, entry: Entry) -> dict[str, torch.Tensor]:
        fills = [fill for fill in self._model.flat.fills if fill is not None]
        if len(fills) == len(self.specs):
            tensors = [filled(spec, fill, param, entry.offload) for spec, fill in zip(self.specs.values(), fills)]
        else:
            tensors = self.flat.initial({PATH: param}, [param] * len(self.specs), [entry.offload] * len(self.specs))
        state = dict(zip(self.specs, tensors))
        state[DITHER].fill_(first_dither_step(entry))
        if param.is_complex():
            state |= {name: torch.view_as_complex(state[name]) for name in self.moments}
        return state

    def job(self, tensors: list[torch.Tensor], numbers: Sequence[float]) -> Job:
        """The step of a parameter, its state and its gradient, which are `tensors` in that order."""
        param, tensors = tensors[0], list(map(real, tensors))
        if isinstance(param, DTensor) and (self.recipe.steps_parts(self.setting) or not split_axes(param)):
            return self._shard_job(list(map(local, tensors)), numbers)
        return Job.of(self._routine(tensors[-1].dtype, len(numbers), param.device), tensors, numbers)

    def _shard_job(self, tensors: list[torch.Tensor], numbers: Sequence[float]) -> Job:
        # A process whose shard is empty steps a stand-in, so that its counts keep up with the others'.
        shard = self.of_shape([max(size, 1) for size in tensors[0].shape])
        routine = shard._routine(tensors[-1].dtype, len(numbers), tensors[0].device)
        tensors = [x if x.numel() else x.new_zeros(spec.shape) for x, spec in zip(tensors, routine.specs)]
        for tensor, spec in zip(tensors, routine.specs):
            spec.check(tensor, f"A shard of the state of a {self.shape} parameter")
        return Job.of(routine, tensors, numbers)

    def _routine(self, gradient: torch.dtype, numbers: int, device: torch.device) -> Routine:
        if (key := (gradient, numbers, device)) not in self._routines:
            model = self._model.flat.routine((gradient,), numbers, device)
            resized = model if self._model is self else model.resized(self._resized(model.specs))
            self._routines[key] = resized or self.flat.routine((gradient,), numbers, device)
        return self._routines[key]

    def _resized(self, specs: Sequence[Spec]) -> Sequence[Spec]:
        """What the model's tensors are for this shape."""
        if self._model is self:
            return specs
        old, new = (Layout.of(store.shape, self.setting.block_size) for store in (self._model, self))
        shapes = {old.codes_shape(n): new.codes_shape(n) for n in (1, 2, 4)}
        shapes |= {old.scales_shape: new.scales_shape, (): ()}
        return [Spec.of(jax.ShapeDtypeStruct(shapes[spec.struct.shape], spec.in_jax)) for spec in specs]

    def _keys(self) -> dict[int, str]:
        """The key of the array at each position in the flat state."""
        positions = self._model.flat.positions
        keys = {position: self._name(place) for place, position in trees.by_name(positions.inner).items()}
        keys[positions.dither_step] = DITHER
        for moment in read_moments(positions).get(PATH, ()):
            if moment.storage.format != EXACT.name:
                storage = moment.storage._replace(shape=self.shape, over=self._name(moment.storage.over))
                keys.update(zip(moment.arrays, moment_keys(self._name(moment.name), storage)))
        for mode, residuals in positions.residuals.items():
            if residuals:
                keys[residuals[PATH]] = f"{RESIDUAL} {mode}"
        return keys

    def _name(self, place: str) -> str:
        """torch's name for what is at this path in Optax's state."""
        field = place.removesuffix(f"/{PATH}").rpartition("/")[2]
        return self.recipe.names.get(field, field)

    def _build(self, numbers: Sequence[ArrayLike], platform: str) -> optax.GradientTransformation:
        setting = self.setting
        options: Options = {
            "bits": setting.label,
            "full_precision": setting.exact,
            "min_size": 0,
            "block_size": setting.block_size,
            "weight_rounding": setting.weight_rounding,
            # Naming the back end sends float32 state through it too, where it is stepped in place.
            "implementation": setting.implementation or ("cpu" if platform == "cpu" else None),
        }
        if self.dtype == torch.float64:  # No kernel takes it, and the core finds no moment to give a width to.
            options |= {"bits": 32, "implementation": None}
        return self.recipe.build(numbers, options)


def first_dither_step(entry: Entry) -> int:
    """Parameters of one shape share a kernel and its salt, so their dithers differ by where their counts begin."""
    return zlib.crc32(str(entry.position).encode()) >> 1


@functools.lru_cache(maxsize=4096)
def _store(recipe: GroupRecipe, setting: Setting, shape: tuple[int, ...], dtype: torch.dtype) -> Store:
    return Store(recipe, setting, shape, dtype)
