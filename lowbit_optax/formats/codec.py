"""All the moments of one parameter, decoded and encoded together."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lowbit_optax.formats.base import Format, Noise, select
from lowbit_optax.formats.dither import dither


@dataclasses.dataclass(frozen=True)
class Codec:
    """Decodes and encodes one block of each moment of a parameter.

    A block is a 1-D array. Its codes are int32 in `[0, 2**bits)`, or the floats themselves for an unscaled format,
    and its scale word is an int32 scalar, or None for an unscaled format.

    Attributes:
      formats: Each moment's format.
      over: For a moment in a relative format, the position of its non-negative partner; otherwise None.
    """

    formats: tuple[Format, ...]
    over: tuple[int | None, ...]

    def __post_init__(self) -> None:
        for fmt, partner in zip(self.formats, self.over, strict=True):
            if fmt.relative and (partner is None or self.formats[partner].relative):
                raise ValueError(f"The format {fmt.name} needs a non-negative moment as its partner.")

    def decode(self, codes: Sequence[Array], scales: Sequence[Any]) -> list[Array]:
        """The float32 values of each moment. Zero codes with a zero scale word are zeros."""
        values = [fmt.decode(c, s) for fmt, c, s in zip(self.formats, codes, scales, strict=True)]
        return [x * self._root(i, values) if self.formats[i].relative else x for i, x in enumerate(values)]

    def encode(
        self, values: Sequence[Array], old_scales: Sequence[Any], index: Array, step: Array, salt: Array
    ) -> tuple[list[Array], list[Array | None]]:
        """The codes and the scale word of each moment. Scaled formats store what is not finite as zero.

        Args:
          values: Each moment's float32 values.
          old_scales: The scale words being replaced, or zeros.
          index: Each element's flat position in the whole array, as uint32.
          step: The step count, as uint32.
          salt: A uint32 that tells this parameter from the others.
        """
        element, block = dither(index, step, salt), dither(jnp.uint32(0), step, salt)
        encoded: dict[int, tuple[Array, Array | None]] = {}
        stored: dict[int, Array] = {}
        for i in sorted(range(len(values)), key=lambda i: self.formats[i].relative):
            fmt, x, partner = self.formats[i], values[i], self.over[i]
            if fmt.relative and partner is not None:
                if partner not in stored:
                    stored[partner] = self.formats[partner].decode(*encoded[partner])
                # A partner that overflowed is stored as zero, and the ratio to that would swamp the block.
                x = select(values[partner] < np.float32(np.inf), x / self._root(i, stored), 0.0)
            noise = Noise(element * _stream(2 * i), block * _stream(2 * i + 1))
            encoded[i] = fmt.encode(x, old_scales[i], noise)
        return [encoded[i][0] for i in sorted(encoded)], [encoded[i][1] for i in sorted(encoded)]

    def _root(self, i: int, values: Any) -> Array:
        return self.formats[i].root(jnp.abs(values[self.over[i]]))


def _stream(n: int) -> np.uint32:
    """An odd factor that turns the dither into another sequence."""
    return np.uint32((1, 11, 29, 199, 521, 3571)[n % 6] + 2 * (n // 6))
