"""The format of non-negative moments: a logarithmic grid from the block's greatest value to its least."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from .base import MAGNITUDE, OCTAVE, ONE, Format, Noise, as_bits, as_float, is_positive, positive_range, select
from .dither import round_bits

_UNIT = 2.0**-32  # Takes a word of noise to [-0.5, 0.5].
_MARGIN = 1 + 2.0**-19  # On the gap, so that no rounding error takes the least value past the last code.
# Last bits of room at each end. XLA may compute a value twice, once for the range, and fuse other products each time.
# It also puts a block of equal values in the middle of the grid, which a pool relies on.
_SLACK = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Logarithmic(Format):
    """Code 0 is zero, code 1 is the block's greatest value, and each further code is one gap lower in float bits.

    The scale word holds the greatest value's leading bits above the gap, a float with five bits of exponent.

    Attributes:
      levels: The number of codes besides 0. They reach down to the block's least positive value.
    """

    levels: int

    @property
    def _mantissa(self) -> int:
        """The gap's bits of mantissa. Many levels need a precise top more than they need a precise gap."""
        return 6 if self.bits >= 8 else 9

    def greatest(self, scale: Array) -> Array:
        """The value of code 1."""
        return as_float((scale >> 1) & (MAGNITUDE & -(16 << self._mantissa)))

    def decode(self, codes: Array, scale: Array) -> Array:
        gap = self._unpack(scale)
        bits = as_bits(self.greatest(scale)) + gap - codes * gap
        if self.bits >= 8:  # A kept gap may reach below the least float.
            bits = jnp.maximum(bits, OCTAVE)
        return as_float(select(codes > 0, bits, 0))

    def encode(self, values: Array, old_scale: Array, noise: Noise, zero: int = 0) -> tuple[Array, Array]:
        """`zero` is the code to give in place of 0."""
        low, high = positive_range(values)
        low, high = low - _SLACK, high + _SLACK
        gap = (high - low).astype(jnp.float32) * (_MARGIN / (self.levels - 1)) + 1
        dropped, dither = 23 - self._mantissa, as_bits(noise.element).astype(jnp.float32)
        # Codes count from the exact top, which is dithered on its own: a block that grows or decays as a whole
        # then keeps its codes.
        if self.bits >= 8:
            # A new gap rounds every element afresh, which a slow average piles up. So keep one that nearly fits.
            needed, old = ((as_bits(gap) - ONE) >> dropped) + 1, self._packed_gap(old_scale)
            packed = select((old >= needed) & (old <= needed + 2), old, needed)
            gap = self._unpack(packed).astype(jnp.float32)
            place = (high - as_bits(values)).astype(jnp.float32) * (1 / gap) + (dither * _UNIT + 1.5)
        else:
            packed = round_bits(as_bits(gap) - ONE, dropped, noise.block) >> dropped
            high += ((high - low) >> 21) + 1  # Or a rounding error could take the greatest value to code 0.
            place = self._leaning_place(values, high, gap, dither)
        codes = select(is_positive(values), place, float(zero)).astype(jnp.int32)
        return codes, (round_bits(high, self._mantissa + 4, noise.block) << 1) | packed

    def _leaning_place(self, values: Array, high: Array, gap: Array, dither: Array) -> Array:
        """The codes before truncation, on a grid whose levels may be octaves apart.

        A lean of `x` makes a slowly moving value about `1 + 2 * x` times as ready to go up a level as down. Values
        that lie on a level stay there, whatever the lean.
        """
        octaves = gap * (1 / OCTAVE)
        # Measured to keep the step's mean size: noise lengthens it a little, wandering among wide levels shortens it.
        lean = jnp.maximum(0.04 - 0.035 * octaves, -0.1)
        offset = dither * (dither * (lean * _UNIT**2) + _UNIT) + (self.levels + 0.5 - lean * 0.25)
        # Too small a value makes a wild step, and the least level holds the smallest. So the last gap leans up.
        last_lean = jnp.minimum(octaves * 0.14, 0.5)
        bottom = high - (gap * (self.levels - 1)).astype(jnp.int32)
        depth = (bottom - as_bits(values)).astype(jnp.float32)  # Never positive.
        per_gap = 1 / gap
        extra = per_gap * last_lean
        # Gaps are counted linearly, but for a parabola across the last one.
        return depth * jnp.maximum(depth * (extra * per_gap) + (per_gap + extra), per_gap) + offset

    def _packed_gap(self, scale: Array) -> Array:
        return scale & ((32 << self._mantissa) - 1)

    def _unpack(self, scale: Array) -> Array:
        return as_float((self._packed_gap(scale) << (23 - self._mantissa)) + ONE).astype(jnp.int32)
