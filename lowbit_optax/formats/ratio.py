"""Formats for a fast signed average that is divided by the root of a non-negative partner.

That ratio has about one size across a block, even beside an outlier, so a grid of fixed shape fits it. The
codec divides, and hands over finite values only.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from .base import OCTAVE, SIGN, Format, Noise, as_bits, as_float, clamp, largest

_ZERO = 0xFF  # The scale word's low bits.
_LEAST_GAP = 27 * OCTAVE  # 2**-100, far enough from underflow that both ends count in the gap.
_FADE = 16  # From this code on, a decay of 0.96 moves a value by more than half a gap.


@dataclasses.dataclass(frozen=True)
class Ratio(Format):
    """256 evenly spaced codes over the block's range. The scale word is the gap, with zero's code in its low byte."""

    def decode(self, codes: Array, scale: Array) -> Array:
        return (codes - (scale & _ZERO)).astype(jnp.float32) * as_float(scale & ~_ZERO)

    def encode(self, values: Array, old_scale: Array, noise: Noise) -> tuple[Array, Array]:
        above, below = (as_float(jnp.maximum(jnp.max(bits), 0)) for bits in (as_bits(values), as_bits(values) ^ SIGN))
        gap = jnp.maximum((as_bits(above * (1 / 254) + below * (1 / 254)) + _ZERO + 1) & ~_ZERO, _LEAST_GAP)
        per_unit = 1 / as_float(gap)
        zero = (below * per_unit).astype(jnp.int32) + 1
        return _round(values * per_unit, zero.astype(jnp.float32), noise.element, reach=255), gap | zero


@dataclasses.dataclass(frozen=True, kw_only=True)
class NarrowRatio(Format):
    """A few codes on each side of zero, up to the block's greatest magnitude. The scale word is the gap at zero.

    Attributes:
      levels: The number of codes, which is odd. The middle one is zero.
      fine: How many codes on each side are one gap apart. Those further out are a gap and a half apart.
    """

    relative: bool = True
    levels: int
    fine: int

    def decode(self, codes: Array, scale: Array) -> Array:
        place = (codes - self.levels // 2).astype(jnp.float32)
        return (place * 3 - clamp(place, -self.fine, self.fine)) * (as_float(scale) * 0.5)

    def encode(self, values: Array, old_scale: Array, noise: Noise) -> tuple[Array, Array]:
        side = self.levels // 2
        gap = jnp.maximum(largest(jnp.abs(values)) * (2 / (3 * side - self.fine)), 2.0**-125)
        thirds = values * ((1 / 3) / gap)
        place = thirds * 2 + clamp(thirds, -self.fine / 3, self.fine / 3)
        # With gaps this wide, sharing the partner's dither would correlate the two errors and bias their product.
        return _round(place, float(side), noise.element * np.uint32(9), reach=side), as_bits(gap)


def _round(place: Array, zero: Array | float, noise: Array, reach: int) -> Array:
    """Rounds to a code, with dither that fades out away from zero.

    Dither doubles the variance of rounding, and only small codes need it: without, they never decay and they miss
    small gradients. It stays under a whole gap, so zero is kept and no code leaves the range.
    """
    amplitude = 0.999 * 2.0**-32 - jnp.abs(place) * (2.0**-32 / _FADE)
    if reach >= _FADE:
        amplitude = jnp.maximum(amplitude, 0.0)
    return (place + (as_bits(noise).astype(jnp.float32) * amplitude + (zero + 0.5))).astype(jnp.int32)
