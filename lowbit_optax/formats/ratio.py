"""Formats for a fast signed average that is divided by the root of a non-negative partner.

That ratio has about one size across a block, even beside an outlier, so a grid of fixed shape fits it. The
codec divides, and hands over finite values only.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from .base import MAGNITUDE, OCTAVE, SIGN, Format, Noise, as_bits, as_float, clamp, largest, reach

# A scale word with this bit has codes that wrap around, as two's complement does, so that zeroed codes are zeros.
# Without it they count up from the least level.
_WRAPPED = SIGN
_NEGATIVES = 0xFF  # The scale word's low bits.
_LEAST_GAP = 27 * OCTAVE  # 2**-100, far enough from underflow that both ends count in the gap.
_WHOLE = 1.5 * 2**23  # Floats near it are whole, so adding it rounds. The low bits of the sum then count from zero.
_FADE = 16  # From this code on, a decay of 0.96 moves a value by more than half a gap.


@dataclasses.dataclass(frozen=True)
class Ratio(Format):
    """256 evenly spaced levels over the block's range.

    The scale word is the gap, with the number of negative levels in its low byte.

    Attributes:
      fades: Whether the dither fades out away from zero. It has no bearing on what the codes mean.
    """

    fades: bool = True

    def decode(self, codes: Array, scale: Array) -> Array:
        negatives, gap = scale & _NEGATIVES, as_float(scale & (MAGNITUDE & ~_NEGATIVES))
        # Both products are exact, so zero is too.
        middle = (128 - negatives).astype(jnp.float32) * gap
        return _from_middle(codes, scale, negatives, self.bits) * (gap * 2.0**-24) + middle

    def encode(self, values: Array, old_scale: Array, noise: Noise) -> tuple[Array, Array]:
        above, below = reach(values)
        gap = jnp.maximum((as_bits(above * (1 / 254) + below * (1 / 254)) + 256) & ~_NEGATIVES, _LEAST_GAP)
        per_unit = 1 / as_float(gap)
        negatives = (below * per_unit).astype(jnp.int32) + 1
        dither = as_bits(noise.element).astype(jnp.float32)
        return _round(values * per_unit, dither, most=255, fades=self.fades) & 255, _WRAPPED | gap | negatives


@dataclasses.dataclass(frozen=True, kw_only=True)
class NarrowRatio(Format):
    """A few codes on each side of zero, up to the block's greatest magnitude. The scale word is the gap at zero.

    Attributes:
      levels: The number of levels, which is odd. The middle one is zero.
      fine: How many codes on each side are one gap apart. Those further out are a gap and a half apart.
      pooled: Whether a pool stores the codes. It takes them counted from zero, with their signs.
    """

    relative: bool = True
    levels: int
    fine: int
    pooled: bool = False

    def decode(self, codes: Array, scale: Array) -> Array:
        side = self.levels // 2
        if self.pooled:
            place = codes.astype(jnp.float32)
        else:
            place, scale = _from_middle(codes, scale, side, self.bits) * 2.0**-28 + (8 - side), scale & MAGNITUDE
        # This way round, a GPU fuses the subtraction with the product.
        return (place * -3 + clamp(place, -self.fine, self.fine)) * (as_float(scale) * -0.5)

    def encode(self, values: Array, old_scale: Array, noise: Noise) -> tuple[Array, Array]:
        side = self.levels // 2
        gap = jnp.maximum(largest(jnp.abs(values)) * (2 / (3 * side - self.fine)), 2.0**-125)
        thirds = values * ((1 / 3) / gap)
        place = thirds * 2 + clamp(thirds, -self.fine / 3, self.fine / 3)
        # With gaps this wide, sharing the partner's dither would correlate the two errors and bias their product.
        # Folded in two it is still uniform, and costs less than a word of its own.
        dither = jnp.abs(as_bits(noise.element).astype(jnp.float32)) * 2 - 2.0**31
        codes = _round(place, dither, most=side, origin=_WHOLE - side * self.pooled)  # A pool then subtracts no more.
        return (codes, as_bits(gap)) if self.pooled else (codes & 15, _WRAPPED | as_bits(gap))


def _from_middle(codes: Array, scale: Array, negatives: Array | int, bits: int) -> Array:
    """How many levels each code is above level `2**(bits - 1)`, times `2**(32 - bits)`.

    At the top of an int32 the codes wrap around by themselves, which saves a mask.
    """
    first = ((scale >> 31) & negatives) - 2 ** (bits - 1)
    return ((codes << (32 - bits)) + (first << (32 - bits))).astype(jnp.float32)


def _round(place: Array, dither: Array, most: int, fades: bool = True, origin: float = _WHOLE) -> Array:
    """Rounds to a level, counted from zero, with dither in [-2**31, 2**31] that fades out away from zero.

    Dither doubles the variance of rounding, and only small codes need it: without, they never decay and they miss
    small gradients. It stays under a whole gap, so zero is kept and no code leaves the range.
    """
    amplitude = 0.999 * 2.0**-32 - (jnp.abs(place) * (2.0**-32 / _FADE) if fades else 0)
    if fades and most >= _FADE:
        amplitude = jnp.maximum(amplitude, 0.0)
    return as_bits(dither * amplitude + place + origin) - np.float32(origin).view(np.int32)
