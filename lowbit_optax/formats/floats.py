"""Formats whose codes are floating-point numbers."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .base import Format, Noise, as_bits, as_float, is_finite, largest, select
from .dither import round_bits, round_to


@dataclasses.dataclass(frozen=True)
class Plain(Format):
    """float32 as it is, or bfloat16 with dither."""

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(self.name)

    @property
    def scaled(self) -> bool:
        return False

    def decode(self, codes: Array, scale: Array) -> Array:
        return codes.astype(jnp.float32)

    def encode(self, values: Array, old_scale: Any, noise: Noise) -> tuple[Array, None]:
        if self.bits == 32:
            return values, None
        return round_to(values, self.dtype, noise.element).astype(self.dtype), None


_E4M3_MAX = 448.0
_E4M3_TINY = 2.0**-6  # The least normal value, whose code is 8.
_E4M3_BIAS = 120 << 3  # float32's exponent bias less e4m3's, in codes.


@dataclasses.dataclass(frozen=True)
class Float8(Format):
    """e4m3 codes times a float32 scale. Without `signed`, a positive value never becomes zero."""

    signed: bool = True

    def decode(self, codes: Array, scale: Array) -> Array:
        size = codes & 0x7F
        value = select(size < 8, size.astype(jnp.float32) * (_E4M3_TINY / 8), as_float((size + _E4M3_BIAS) << 20))
        return as_float(as_bits(value * as_float(scale)) | ((codes >> 7) << 31))

    def encode(self, values: Array, old_scale: Array, noise: Noise) -> tuple[Array, Array]:
        values = select(is_finite(values), values, 0.0)
        size = jnp.abs(values)
        scale = jnp.maximum(largest(size) * (1 / _E4M3_MAX), 2.0**-117)
        size = jnp.minimum(size * (1 / scale), _E4M3_MAX)
        subnormal = size < _E4M3_TINY
        rounded = round_bits(as_bits(select(subnormal, size + _E4M3_TINY, size)), 20, noise.element) >> 20
        codes = select(subnormal, rounded - (_E4M3_BIAS + 8), rounded - _E4M3_BIAS)
        if self.signed:
            return codes | ((as_bits(values) >> 24) & 0x80), as_bits(scale)
        return select(values > 0, jnp.maximum(codes, 1), 0), as_bits(scale)
