"""Formats for non-negative moments."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from lowbit_optax.formats.base import INFINITY, OCTAVE, Format, Noise, as_bits, as_float, as_unsigned, clamp, select
from lowbit_optax.formats.dither import centred, round_bits


@dataclasses.dataclass(frozen=True)
class Logarithmic(Format):
    """Code 0 is zero; the others are evenly spaced in float bits from the least positive value to the greatest."""

    def _grid(self, scale: Array) -> tuple[Array, Array]:
        low, high = (scale & 0xFFFF) << 15, ((scale >> 16) & 0xFFFF) << 15
        gap = ((high - low).astype(jnp.float32) * (1 / (2**self.bits - 2))).astype(jnp.int32)
        return low, jnp.maximum(gap, 1)

    def decode(self, codes: Array, scale: Array) -> Array:
        low, gap = self._grid(scale)
        return as_float(select(codes > 0, codes * gap + (low - gap), 0))

    def encode(self, values: Array, old_scale: Array, noise: Noise) -> tuple[Array, Array]:
        bits = as_bits(values)
        positive = as_unsigned(bits - OCTAVE) < INFINITY - OCTAVE
        low, high = (
            clamp(round_bits(end, 15, noise.block), OCTAVE, INFINITY - (1 << 16))
            for end in (jnp.min(select(positive, bits, INFINITY)), jnp.max(select(positive, bits, 0)))
        )
        scale = (jnp.minimum(low, high) >> 15) | (high << 1)
        low, gap = self._grid(scale)
        place = (bits - low).astype(jnp.float32) * (1 / gap.astype(jnp.float32)) + centred(noise.element) + 1.5
        return select(positive, clamp(place, 1.0, 2.0**self.bits - 1).astype(jnp.int32), 0), scale
