"""Formats for signed moments."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from lowbit_optax.formats.base import Format, Noise, as_bits, as_float, clamp, finite_or_zero, largest
from lowbit_optax.formats.dither import centred


@dataclasses.dataclass(frozen=True)
class Linear(Format):
    """Evenly spaced codes up to the block's greatest magnitude."""

    slow: bool = False

    def root(self, partner: Array) -> Array:
        root = super().root(partner)
        return as_float(as_bits(root) & 0x7F800000) if self.slow else root

    def decode(self, codes: Array, scale: Array) -> Array:
        return (codes - 2 ** (self.bits - 1)).astype(jnp.float32) * as_float(scale)

    def encode(self, values: Array, old_scale: Array, noise: Noise) -> tuple[Array, Array]:
        zero = 2 ** (self.bits - 1)
        values = finite_or_zero(values)
        gap = jnp.maximum(largest(jnp.abs(values)) * (1 / (zero - 1)), 2.0**-126)
        place = jnp.rint(values * (1 / gap) + centred(noise.element) * 0.9999)
        return clamp(place, 1.0 - zero, zero - 1.0).astype(jnp.int32) + zero, as_bits(gap)
