"""Keeps small steps from vanishing in 16-bit weights."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from .. import _trees, fusion
from ..formats import round_to
from ._moments import at_rest, on_device, salt
from ._options import ROUNDINGS, check_choice
from ._placement import full

HALVES = (np.dtype(jnp.bfloat16), np.dtype(np.float16))
_NEAREST = np.uint32(2**31)
_RESIDUAL_LEVELS = 127  # on each side, out to half a unit in the last place


def is_half(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and leaf.dtype in HALVES


class RoundWeightsState(NamedTuple):
    """The state of `round_weights`: a count of updates, and `residuals[mode][parameter path]`."""

    dither_step: jax.Array
    residuals: dict[str, dict[str, Any]]


RoundWeightsState.__module__ = "lowbit_optax"  # Pickles name the class, so they must name it where it will stay.


def round_weights(mode: str = "stochastic") -> optax.GradientTransformation:
    """Last in a chain: changes each update of a 16-bit weight to one that lands on a 16-bit value, without bias.

    Args:
        mode: "stochastic" rounds up or down by chance and needs no memory. "kahan" carries what was rounded off in
            2 bytes per weight, and "residual8" in 1. "nearest" changes nothing.

    Returns:
        A transformation that needs `params`. It leaves the updates of other weights as they are.

    Example:
        >>> import lowbit_optax as lowbit, optax
        >>> tx = optax.chain(lowbit.scale_by_adam(), optax.scale(-1e-3), lowbit.round_weights("kahan"))
    """
    check_choice("mode", mode, ROUNDINGS)
    rounding = Rounding(mode)

    def init(params: Any) -> RoundWeightsState:
        return RoundWeightsState(jnp.zeros((), np.uint32), rounding.init(params))

    @functools.partial(fusion.fuse, takes_gradients=True)
    def update(updates: Any, state: RoundWeightsState, params: Any) -> tuple[Any, RoundWeightsState]:
        updates, residuals = rounding.apply(updates, updates, state.residuals, params, state.dither_step)
        return updates, RoundWeightsState(state.dither_step + 1, residuals)

    return optax.GradientTransformation(init, lambda updates, state, params=None: update(updates, state, params))


@dataclasses.dataclass(frozen=True)
class Rounding:
    """One way to round weights.

    Attributes:
        mode: One of ROUNDINGS.
        offload: Whether the residuals live in host memory.
        compensation: The type of Kahan's residuals.
        dtypes: The types of weight that it applies to.
    """

    mode: str
    offload: bool = False
    compensation: np.dtype = HALVES[0]
    dtypes: tuple[np.dtype, ...] = HALVES

    def init(self, params: Any) -> dict[str, dict[str, Any]]:
        residuals = {}
        for (path, param), (_, box) in zip(_trees.by_name(params).items(), _trees.entries(params)):
            if self._residual_type and self._applies(param):
                zeros = full(param, 0, jax.ShapeDtypeStruct(param.shape, self._residual_type))
                residuals[path] = _trees.rebox(
                    box, jax.device_put(zeros, jax.memory.Space.Host) if self.offload else zeros
                )
        # Even with no residuals there is a key, or msgpack would drop those of a checkpoint without a word.
        return {self._key: residuals} if any(map(is_half, jax.tree.leaves(params))) or residuals else {}

    def apply(self, updates: Any, grads: Any, residuals: Any, params: Any, step: jax.Array) -> tuple[Any, Any]:
        """The updates, rounded and in the types of the 16-bit `grads`, and the new residuals. Runs under `fuse`."""
        new, gradients = _trees.by_name(updates), _trees.by_name(grads)
        weights = _trees.by_name(grads if params is None else params)
        paths = [path for path in new if self.mode != "nearest" and self._applies(weights.get(path))]
        if paths and params is None:
            raise ValueError(f"Rounding the 16-bit weight {paths[0]!r} needs it: pass params, or round to 'nearest'.")
        self._check(residuals, paths)
        carried = dict(residuals.get(self._key, {}))
        for path in paths:
            old = on_device(jax.tree.leaves(carried[path])[0], self.offload) if carried else None
            noise = fusion.noise(weights[path], step, salt(path + " weight"), path)
            new[path], residual = self._round(weights[path], new[path].astype(np.float32), old, noise)
            if residual is not None:
                carried[path] = _trees.with_leaves(carried[path], [at_rest(residual, self.offload)])
        for path in new.keys() & gradients.keys():
            if is_half(gradients[path]):  # Optax's wrappers expect updates like the gradients.
                new[path] = new[path].astype(gradients[path].dtype)
        return _trees.with_leaves(updates, new.values()), {self._key: carried} if carried else residuals

    @property
    def _residual_type(self) -> Any:
        return {"kahan": self.compensation.name, "residual8": "int8"}.get(self.mode)

    @property
    def _key(self) -> str:
        return f"v1 mode={self.mode} dtype={self._residual_type}" if self._residual_type else "v1 no residuals"

    def _applies(self, weight: Any) -> bool:
        return hasattr(weight, "dtype") and weight.dtype in self.dtypes

    def _check(self, residuals: Any, paths: list[str]) -> None:
        found = {path: key for key, group in residuals.items() for path in group}
        expected = dict.fromkeys(paths, self._key) if self._residual_type else {}
        for path in sorted(found.keys() | expected.keys()):
            if found.get(path) != expected.get(path):
                raise ValueError(
                    f"The state's rounding residual for {path!r} is {found.get(path)!r}, "
                    f"but weight rounding {self.mode!r} on these weights takes {expected.get(path)!r}."
                )

    def _round(self, weight: jax.Array, update: jax.Array, residual: Any, noise: jax.Array) -> tuple[jax.Array, Any]:
        dtype, weight = weight.dtype, weight.astype(np.float32)
        if self.mode == "stochastic":
            return _rounded(weight + update, dtype, noise) - weight, None
        update += residual.astype(np.float32) * (1 if self.mode == "kahan" else residual_unit(weight, dtype))
        target = _rounded(weight + update, dtype, _NEAREST)
        left = update - (target - weight)
        # The residual is dithered too, or a step far below its own precision would still vanish.
        if self.mode == "kahan":
            return target - weight, _rounded(left, self.compensation, noise).astype(self.compensation)
        level = (
            left / residual_unit(target, dtype)
            + lax.bitcast_convert_type(noise, np.int32).astype(np.float32) * 2.0**-32
        )
        limit = np.float32(_RESIDUAL_LEVELS)
        return target - weight, lax.clamp(-limit, jnp.round(level), limit).astype(np.int8)


def _rounded(x: jax.Array, dtype: np.dtype, noise: Any) -> jax.Array:
    return x if dtype == np.float32 else round_to(x, dtype, noise)


def residual_unit(weight: jax.Array, dtype: np.dtype) -> jax.Array:
    info = jnp.finfo(dtype)
    octave = lax.bitcast_convert_type(lax.bitcast_convert_type(weight, np.int32) & 0x7F800000, np.float32)
    # The floor keeps the unit a normal float32, which no device flushes to zero.
    return jnp.maximum(octave, max(float(info.tiny), 2.0**-100)) * (float(info.eps) / (2 * _RESIDUAL_LEVELS))
