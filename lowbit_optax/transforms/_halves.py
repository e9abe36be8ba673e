"""The arithmetic of adding a float32 update to a 16-bit weight, without losing its small part. It runs under `fuse`.

Each part is a `jit`, so that its numbers stay constants in a kernel, and leaves of one shape share its trace.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import fusion
from ..formats import round_to
from ..formats.base import INFINITY, as_bits, as_float, as_unsigned, clamp, is_finite, select
from ..formats.dither import centred, uniform
from ..trees import PyTree

HALVES = (np.dtype(jnp.bfloat16), np.dtype(np.float16))
_NEAREST = np.uint32(2**31)
_RESIDUAL_LEVELS = 127  # on each side, out to half a unit in the last place


def is_half(leaf: PyTree) -> bool:
    return hasattr(leaf, "dtype") and leaf.dtype in HALVES


@jax.jit
def stirred(noise: jax.Array, source: jax.Array, step: jax.Array) -> jax.Array:
    """`noise` shifted by the bits of `source`: a new optimizer repeats the last one's counts, but not its gradients.

    The factor is a hash of the step. Were it fixed, a steady source would leave each word foretold by the last, and an
    update that depends on earlier roundings, as lookahead's does, would be rounded with a bias.
    """
    factor = ~jnp.broadcast_to(step, source.shape)  # so that a kernel computes it, once, and needs no operand for it
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        factor *= np.uint32(multiplier)
        factor ^= factor >> 16
    return as_unsigned(source.astype(np.float32)) * (factor | 1) + noise


@functools.partial(jax.jit, static_argnames="dtype")
def rounded(x: jax.Array, noise: jax.Array, dtype: np.dtype) -> jax.Array:
    """`x` rounded up or down to `dtype`, without bias."""
    return _rounded(x, noise, dtype).astype(dtype)


@jax.jit
def dithered(weight: jax.Array, update: jax.Array, noise: jax.Array) -> jax.Array:
    """An update with the same mean, which moves `weight` without bias when the sum is rounded to nearest.

    In units of the last place, one of size `s` becomes uniform on `s ± 1/2`. Below 1/2, it is uniform on (0, 1) with
    probability `2 * s`, and otherwise zero. Whole units would do as well, until someone scaled them: 0.6 of a unit is
    rounded to all of it. These never go further than their scale asks, and zero stays zero.
    """
    total = weight.astype(np.float32) + update
    unit, size = _last_place(total, weight.dtype), jnp.abs(update)
    reach = jnp.maximum(size, unit / 2) + unit / 2
    fall = uniform(noise) * jnp.maximum(unit / (2 * size), 1) * unit
    size = select(fall < reach, reach - fall, 0.0)
    is_in_range = jnp.abs(total) < float(jnp.finfo(weight.dtype).max)
    return fusion.straight_through(select(is_in_range, select(update < 0, -size, size), update), update)


@jax.jit
def compensated(weight: jax.Array, update: jax.Array, residual: jax.Array, noise: jax.Array) -> tuple[Any, Any]:
    """The new weight, as a float32, and the new residual. An int8 residual counts in `residual_unit`."""
    dtype, weight, in_levels = weight.dtype, weight.astype(np.float32), residual.dtype == np.int8
    update += residual.astype(np.float32) * residual_unit(weight, dtype) if in_levels else residual.astype(np.float32)
    target = _rounded(weight + update, _NEAREST, dtype)
    left = select(is_finite(target), update - (target - weight), 0.0)
    # The residual is dithered too, or a step far below its own precision would still vanish.
    if not in_levels:
        return target, rounded(left, noise, residual.dtype)
    level, limit = left / residual_unit(target, dtype) + centred(noise), np.float32(_RESIDUAL_LEVELS)
    return target, lax.clamp(-limit, jnp.round(level), limit).astype(np.int8)


@jax.jit
def update_to(target: jax.Array, weight: jax.Array, update: jax.Array) -> jax.Array:
    """What to add to `weight` to reach `target`. From infinity, the difference would be NaN."""
    weight = weight.astype(np.float32)
    return select(is_finite(weight), target - weight, update)


def residual_unit(weight: jax.Array, dtype: np.dtype) -> jax.Array:
    return _last_place(weight, dtype) * (1 / (2 * _RESIDUAL_LEVELS))


def _last_place(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """The gap between the values of `dtype` around `x`."""
    info = jnp.finfo(dtype)
    # The bounds keep it finite, and a normal float32, which no device flushes to zero.
    return clamp(as_float(as_bits(x) & INFINITY), max(float(info.tiny), 2.0**-100), 2.0**127) * float(info.eps)


def _rounded(x: jax.Array, noise: Any, dtype: np.dtype) -> jax.Array:
    return x if dtype == np.float32 else fusion.straight_through(round_to(x, dtype, noise), x)
