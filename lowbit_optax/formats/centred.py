"""Five levels for a non-negative moment. Evenly spaced, so few would lose a whole block to one outlier."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .base import MAGNITUDE, OCTAVE, ONE, Noise, as_bits, as_float, clamp, is_positive, positive_range, select
from .dither import centred, round_bits

GAP_BITS = 14  # A float with five bits of exponent, as in `Logarithmic`.
GAP_MASK = 2**GAP_BITS - 1
_DROPPED = 23 - (GAP_BITS - 5)


class Scales(NamedTuple):
    """`word` has the middle level's leading bits above the gap over it. `below` is the gap under it."""

    word: Array
    below: Array


@dataclasses.dataclass(frozen=True)
class Centred:
    """Code 0 is zero. Codes 1 to 5 are the block's greatest value, its geometric mean in the middle, and its least.

    In float bits, codes 2 and 4 are a gap from the middle, and the ends three gaps. Each side has its own gap.
    """

    bits, levels = 2, 5

    def greatest(self, scales: Scales) -> Array:
        return as_float(_middle(scales) + 3 * _unpack(scales.word))

    def decode(self, codes: Array, scales: Scales) -> Array:
        place = 3 - codes
        gaps = place * 2 - clamp(place, -1, 1)
        bits = _middle(scales) + gaps * select(place > 0, _unpack(scales.word), _unpack(scales.below))
        return as_float(select(codes > 0, clamp(bits, OCTAVE, MAGNITUDE - OCTAVE), 0))

    def encode(self, values: Array, old_scales: Scales, noise: Noise, zero: int = 0) -> tuple[Array, Scales]:
        """`zero` is the code to give in place of 0."""
        (low, high), present = positive_range(values), is_positive(values)
        count = jnp.maximum(jnp.sum(present.astype(jnp.int32), dtype=jnp.int32).astype(jnp.float32), 1.0)
        # Shifted, the bits of a block of 4,096 add up within an int32.
        total = jnp.sum(select(present, as_bits(values) >> 12, 0), dtype=jnp.int32).astype(jnp.float32)
        middle = clamp((total * 2.0**12 / count + 2.0**11).astype(jnp.int32), low, high)
        above, below = (span.astype(jnp.float32) * (1 / 3) + 1 for span in (high - middle, middle - low))

        height = (as_bits(values) - middle).astype(jnp.float32)
        gaps = height * select(height > 0, 1 / above, 1 / below)
        codes = clamp((gaps + clamp(gaps, -1.0, 1.0)) * -0.5 + (centred(noise.element) + 3.5), 1.0, 5.0)
        above, below = (round_bits(as_bits(gap) - ONE, _DROPPED, noise.block) >> _DROPPED for gap in (above, below))
        word = (round_bits(middle, GAP_BITS - 1, noise.block) << 1) | above
        return select(present, codes, float(zero)).astype(jnp.int32), Scales(word, below)


def _middle(scales: Scales) -> Array:
    return (scales.word >> 1) & (MAGNITUDE & -(2 ** (GAP_BITS - 1)))


def _unpack(word: Array) -> Array:
    return as_float(((word & GAP_MASK) << _DROPPED) + ONE).astype(jnp.int32)
