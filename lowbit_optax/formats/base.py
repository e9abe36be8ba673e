"""What a format is, and the views of a float's bits that all formats work on."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

MAGNITUDE = 0x7FFFFFFF
SIGN = -(1 << 31)
INFINITY = 0x7F800000
ONE = 0x3F800000
OCTAVE = 1 << 23  # A positive float's bits are a piecewise-linear logarithm with this step per doubling.


class Noise(NamedTuple):
    """Uniform uint32 words for one block: one per element for the codes, and a scalar for the scale word."""

    element: Array
    block: Array


@dataclasses.dataclass(frozen=True)
class Format:
    """A way to store one block of one moment.

    Attributes:
      name: What checkpoints record. It alone fixes the meaning of the codes.
      bits: The width of one code.
      relative: Whether the codes hold the moment divided by a root of its non-negative partner.
      feeds_back: Whether it is so coarse that what it loses has to be added to the update.
    """

    feeds_back: ClassVar[bool] = False

    name: str
    bits: int
    relative: bool = False

    @property
    def dtype(self) -> np.dtype:
        """The type in which codes are stored."""
        return np.dtype(np.uint8 if self.bits <= 8 else np.uint16)

    @property
    def per_byte(self) -> int:
        """How many codes are packed into one stored item."""
        return max(8 // self.bits, 1)

    @property
    def scaled(self) -> bool:
        """Whether each block has an int32 scale word."""
        return True

    def decode(self, codes: Array, scale: Array) -> Array:
        """The float32 values of one block."""
        raise NotImplementedError

    def encode(self, values: Array, old_scale: Any, noise: Noise) -> tuple[Array, Array | None]:
        """The codes and the scale word of one block of float32 values."""
        raise NotImplementedError


def as_bits(x: Array) -> Array:
    """The int32 with the same bits."""
    return lax.bitcast_convert_type(x, jnp.int32)


def as_float(x: Array) -> Array:
    """The float32 with the same bits."""
    return lax.bitcast_convert_type(x, jnp.float32)


def as_unsigned(x: Array) -> Array:
    """The uint32 with the same bits."""
    return lax.bitcast_convert_type(x, jnp.uint32)


def select(condition: Array, yes: Any, no: Any) -> Array:
    """`jnp.where` for an array and an array or Python number, in 32 bits even when x64 is enabled."""
    dtype = jnp.result_type(yes, no)
    return jnp.where(condition, jnp.asarray(yes, dtype), jnp.asarray(no, dtype))


def clamp(x: Array, low: Any, high: Any) -> Array:
    """`x` held within [low, high]."""
    return jnp.minimum(jnp.maximum(x, low), high)


def is_finite(x: Array) -> Array:
    """`jnp.isfinite`, which not every back end has."""
    return jnp.abs(x) < np.float32(np.inf)


def is_any_set(codes: Array) -> Array:
    """Whether the block has a code other than zero."""
    return jnp.max(jnp.minimum(codes, 1)) > 0


def largest(magnitudes: Array) -> Array:
    """The block's greatest non-negative float. Integer reductions are the cheapest on every device."""
    return as_float(jnp.max(as_bits(magnitudes)))


def reach(x: Array) -> tuple[Array, Array]:
    """How far the block's finite values go above zero, and how far below."""
    # Unsigned, the bits of the negative values are the greatest, and in the order of their magnitudes.
    above, below = jnp.max(as_bits(x)), as_bits(jnp.max(as_unsigned(x))) ^ SIGN
    return as_float(jnp.maximum(above, 0)), as_float(jnp.maximum(below, 0))


def is_positive(x: Array) -> Array:
    """Whether `x` is in [2**-126, 2**127): not zero, and clear of both underflow and overflow."""
    return as_bits(x) + OCTAVE >= 2 * OCTAVE


def positive_range(x: Array) -> tuple[Array, Array]:
    """The bits of the block's least and greatest value among those that are positive, or zeros if none is.

    Adding to the bits makes all other values wrap around to the losing end, which costs less than selecting.
    """
    greatest = jnp.max(as_bits(x) + OCTAVE)
    least = jnp.min(as_unsigned(as_bits(x) - OCTAVE))
    high = select(greatest >= 2 * OCTAVE, greatest - OCTAVE, 0)
    return select(high > 0, as_bits(least) + OCTAVE, 0), high
