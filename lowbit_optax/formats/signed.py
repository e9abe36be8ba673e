"""The format of a signed moment that is slow, or has no partner to be normalised by."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from .base import OCTAVE, ONE, Format, Noise, as_bits, as_float, clamp, is_positive, select
from .dither import uniform

_OCTAVES = 31  # The scale word's low bits.


@dataclasses.dataclass(frozen=True)
class Signed(Format):
    """A sign and a magnitude on a grid that is linear near zero and logarithmic above, always without bias.

    Magnitude `c` stands for `unit * (2**(octaves * c / top) - 1)`, with float bits as the exponential. `octaves`
    follows how far the block's greatest value is above its typical one: 1 is a linear grid, and 24 keeps the
    neighbours of a millionfold outlier. At 8 bits it also reaches down to a minority of much smaller values. The
    scale word is the float `unit` with `octaves` in its low five bits.
    """

    @property
    def _top(self) -> int:
        return 2 ** (self.bits - 1) - 1

    def _gap(self, octaves: Array) -> Array:
        return octaves * (OCTAVE // self._top)

    def decode(self, codes: Array, scale: Array) -> Array:
        size = (as_float((codes & self._top) * self._gap(scale & _OCTAVES) + ONE) - 1) * as_float(scale & ~_OCTAVES)
        return as_float(as_bits(size) | ((codes & (self._top + 1)) << (32 - self.bits)))

    def encode(self, values: Array, old_scale: Array, noise: Noise) -> tuple[Array, Array]:
        present = is_positive(jnp.abs(values))
        bits = select(present, as_bits(jnp.abs(values)), 0)
        high = jnp.max(bits)
        octaves = self._octaves(bits, present, high, old_scale & _OCTAVES)
        gap = self._gap(octaves)
        unit = as_bits(as_float(high) / (as_float(self._top * gap + ONE) - 1))
        unit = jnp.maximum((unit + _OCTAVES) & ~_OCTAVES, OCTAVE)

        lifted = as_float(bits) * (1 / as_float(unit)) + 1
        place = (as_bits(lifted) - ONE).astype(jnp.float32) * (1 / gap.astype(jnp.float32))
        below = jnp.minimum(place.astype(jnp.int32), self._top - 1)
        lower = below * gap + ONE
        # Dither between the two values, not between their logarithms, which would inflate the average.
        threshold = as_float(lower) + uniform(noise.element) * (as_float(lower + gap) - as_float(lower))
        size = select(lifted > threshold, below + 1, below)
        return size | ((as_bits(values) >> (32 - self.bits)) & (self._top + 1)), unit | octaves

    def _octaves(self, bits: Array, present: Array, high: Array, old: Array) -> Array:
        """How many octaves the grid spans. It changes only when it is clearly wrong, as that rounds all afresh."""
        count = jnp.maximum(jnp.sum(present.astype(jnp.int32), dtype=jnp.int32).astype(jnp.float32), 1.0)
        levels = bits >> 19  # In sixteenths of an octave.
        typical = jnp.sum(levels, dtype=jnp.int32).astype(jnp.float32) / count
        # Reaching a seventh further down gives typical values a few codes.
        wanted = ((high >> 19).astype(jnp.float32) - typical) * (1 / 14)
        if self.bits == 8:  # 4 bits have no codes to spare, and 16 have enough near zero.
            wanted += _octaves_for_the_quiet(select(present, typical.astype(jnp.int32) - levels, 0), count)
        keep = jnp.abs(wanted - old.astype(jnp.float32)) < 1
        return clamp(select(keep, old, jnp.rint(wanted).astype(jnp.int32)), 1, _OCTAVES)


@dataclasses.dataclass(frozen=True)
class Mean(Signed):
    """For a mean of gradients, which must not hide one that is not finite. The code for minus zero stands for NaN."""

    def decode(self, codes: Array, scale: Array) -> Array:
        return select(codes == self._top + 1, np.nan, super().decode(codes, scale))

    def encode(self, values: Array, old_scale: Array, noise: Noise) -> tuple[Array, Array]:
        codes, scale = super().encode(values, old_scale, noise)
        is_held = jnp.abs(values) < 2.0**127
        return select(is_held, select(codes == self._top + 1, 0, codes), self._top + 1), scale


def _octaves_for_the_quiet(depths: Array, count: Array) -> Array:
    """How much further a grid must reach for values that lie `depths` sixteenths of an octave below the typical one.

    Lion moves a quiet weight as far as a loud one, so its sign matters as much.
    """
    excess = clamp(depths - 3 * 16, 0, 8 * 16)
    spread = jnp.sqrt(jnp.sum(excess * excess, dtype=jnp.int32).astype(jnp.float32) / count) * (1 / 16)
    # Gaussian values of one scale seldom have a spread above 0.6 octaves.
    return clamp((spread - 0.6) * 7, 0.0, 12.0)
