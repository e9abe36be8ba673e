"""The format of a signed average in two bits. It is usable only because the weights get what it loses."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from .base import Format, Noise, as_bits, as_float, is_finite, largest, select
from .centred import GAP_MASK

_GAP = 1.1  # in root mean squares. A Gaussian's best is 1.22, but these values crowd round the last step's levels.
_SHARES = 512  # of the greatest value. The squares of 4,096 such add up within an int32.
# A value that only decays would round back to its level for ever. So in one step of 32, it is rounded toward zero.
_TOWARD_ZERO = np.uint32(2**32 // 32)


@dataclasses.dataclass(frozen=True)
class Ternary(Format):
    """Zero, or one gap either side of it, whichever is nearest. The scale word is the gap, with its low bits clear.

    Attributes:
      pooled: Whether a pool stores the codes. It takes them with their signs.
    """

    pooled: bool = False
    levels = 3
    feeds_back = True

    def decode(self, codes: Array, scale: Array) -> Array:
        return (codes if self.pooled else (codes << 30) >> 30).astype(jnp.float32) * as_float(scale)

    def encode(self, values: Array, old_scale: Array, noise: Noise) -> tuple[Array, Array]:
        size = jnp.abs(values) if self.relative else select(is_finite(values), jnp.abs(values), 0.0)
        greatest = largest(size)
        # A sum of integers is the same in any order, so replicas on different processors agree.
        shares = (size * (_SHARES / jnp.maximum(greatest, 2.0**-110))).astype(jnp.int32)
        total, count = (jnp.sum(x, dtype=jnp.int32) for x in (shares * shares, (size > 0).astype(jnp.int32)))
        spread = jnp.sqrt(total.astype(jnp.float32) / jnp.maximum(count, 1).astype(jnp.float32)) * (_GAP / _SHARES)
        gap = greatest * jnp.minimum(spread, 1.0)  # Without the cap, values of one size would be rounded up for ever.
        gap = as_float(as_bits(gap) & ~GAP_MASK)
        is_kept = size > select(noise.element < _TOWARD_ZERO, gap * 1.01, gap * 0.5)
        codes = select(is_kept, (as_bits(values) >> 31) | 1, 0)
        return codes if self.pooled else codes & 3, as_bits(gap)
