"""Stochastic rounding that depends only on the step, the parameter and the element's position."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from .base import SIGN, as_bits, as_float, as_unsigned, select

_GOLDEN = np.uint32(0x9E3779B9)  # 2**32 over the golden ratio
_PLASTIC = np.uint32(0xC13FA9A9)  # 2**32 over the plastic number
_WINDOW_BITS = 7  # Shorter windows break the sequence more often, and longer ones let a period keep step with it.
_HALF_TINY, _HALF_MAX, _HALF_OVERFLOW = 2.0**-14, 65504.0, 65520.0


def dither(index: Array, step: Array, salt: Array) -> Array:
    """Uniform uint32 words, of which the high bits are the good ones.

    Each element steps through a golden-ratio sequence. That covers the interval more evenly than random numbers
    do, so the rounding errors of a slowly moving value cancel sooner.
    """
    return index * _PLASTIC + (_staggered(step) * _GOLDEN + _hash(salt))


def block_dither(step: Array, salt: Array) -> Array:
    """One word for a block's scale, from a sequence that is unrelated to its elements'."""
    return _staggered(step) * _PLASTIC + _hash(salt)


def _staggered(step: Array) -> Array:
    """Each window of steps in order, but from a random start and wrapping around.

    The plain sequence nearly repeats after 89 or 144 steps, so data with that period would always round one way.
    """
    start = _hash(step >> _WINDOW_BITS) >> (32 - _WINDOW_BITS)
    within = np.uint32(2**_WINDOW_BITS - 1)
    return (step & ~within) | ((step + start) & within)


def _hash(x: Array) -> Array:
    x = x * np.uint32(0x85EBCA6B)
    return (x ^ (x >> 15)) * np.uint32(0xC2B2AE35)


def centred(noise: Array) -> Array:
    """The words as float32 in [-0.5, 0.5]."""
    return as_bits(noise).astype(jnp.float32) * 2.0**-32


def uniform(noise: Array) -> Array:
    """The words as float32 in [0, 1)."""
    return as_bits(noise >> 8).astype(jnp.float32) * 2.0**-24


def round_bits(bits: Array, dropped: int, noise: Array) -> Array:
    """Rounds an int32 to a multiple of `2**dropped`, without bias."""
    return (bits + as_bits(noise >> (32 - dropped))) & -(1 << dropped)


def round_to(x: Array, dtype: DTypeLike, noise: Array) -> Array:
    """Rounds float32 values, without bias, to float32 values that `dtype` holds exactly.

    Args:
      x: The values. Those that are not finite are kept; those that overflow `dtype` become infinite.
      dtype: bfloat16 or float16.
      noise: Uniform uint32 words. 0x80000000 rounds to nearest, ties away from zero.
    """
    if jnp.dtype(dtype) == jnp.bfloat16:
        # A NaN with all its bits set would wrap around to zero.
        bits = jnp.minimum(as_unsigned(jnp.minimum(as_bits(x), 0x7FFF0000)), np.uint32(0xFFFF0000))
        return as_float(round_bits(as_bits(bits), 16, noise))
    size = jnp.abs(x)
    # Subnormals are as far apart as the values of the lowest normal octave, so round them there.
    lift = select(size < _HALF_TINY, _HALF_TINY, jnp.zeros_like(size))
    rounded = jnp.minimum(as_float(round_bits(as_bits(size + lift), 13, noise)) - lift, _HALF_MAX)
    rounded = select(size < _HALF_OVERFLOW, rounded, size * np.float32(np.inf))
    return as_float(as_bits(rounded) | (as_bits(x) & SIGN))
