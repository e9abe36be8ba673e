"""All the moments of one parameter, decoded and encoded together."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from .base import Format, Noise, as_bits, as_float, is_finite, is_positive, select
from .dither import block_dither, dither
from .logarithmic import Logarithmic
from .pooled import POOLS, Pool


@dataclasses.dataclass(frozen=True)
class Codec:
    """Decodes and encodes one block of each moment of a parameter.

    A block is a 1-D array. Its codes are int32 in `[0, 2**bits)`, or the floats themselves for an unscaled format,
    and its scale word is an int32 scalar, or None for an unscaled format. A narrow relative moment pools its bits
    with its partner's, so neither can be decoded without the other.

    Attributes:
      formats: Each moment's format.
      over: The position of each signed moment's non-negative partner, or None. A relative format needs one.
    """

    formats: tuple[Format, ...]
    over: tuple[int | None, ...]

    def __post_init__(self) -> None:
        for fmt, partner in zip(self.formats, self.over, strict=True):
            if fmt.relative and (partner is None or self.formats[partner].relative):
                raise ValueError(f"The format {fmt.name} needs a non-negative moment as its partner.")

    def decode(self, codes: Sequence[Array], scales: Sequence[Any]) -> list[Array]:
        """The float32 values of each moment. Zero codes with a zero scale word are zeros."""
        values = {i: self.formats[i].decode(codes[i], scales[i]) for i in self._unpooled()}
        for i, j, pool in self._pools():
            values[i], values[j] = pool.decode(codes[i], codes[j], scales[i], scales[j])
        for i, j in self._pairs():
            values[i] = values[i] * _root(values[j])
        return [values[i] for i in sorted(values)]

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
        values, noise = self._scaled(values, old_scales), _noise(index, step, salt)
        codes: list[Any] = [None] * len(values)
        scales = codes.copy()
        for i in self._unpooled():
            codes[i], scales[i] = self.formats[i].encode(values[i], old_scales[i], noise)
        for i, j, pool in self._pools():
            codes[i], codes[j], scales[i], scales[j] = pool.encode(
                values[i], values[j], old_scales[i], old_scales[j], noise
            )
        return codes, scales

    def lost(
        self, position: int, values: Sequence[Array], old_scales: Sequence[Any], index: Array, step: Array, salt: Array
    ) -> Array:
        """What `encode` takes from one moment. Its partner's rounding leaves the update alone, and is left out."""
        grid: Any = next((pool.ratio for i, _, pool in self._pools() if i == position), self.formats[position])
        partner, value = dict(self._pairs()).get(position), self._scaled(values, old_scales)[position]
        codes, scale = grid.encode(value, old_scales[position], _noise(index, step, salt))
        lost = value - grid.decode(codes, scale)
        return select(is_finite(value), lost, 0.0) if partner is None else lost * _root(values[partner])

    def _scaled(self, values: Sequence[Array], old_scales: Sequence[Any]) -> list[Array]:
        """What each grid is to hold."""
        values = list(values)
        for i, j, pool in self._pools():
            values[j] = _forget(values[i], values[j], pool.greatest(old_scales[i], old_scales[j]))
        for j in set(self._unpooled()).intersection(self.over):
            if isinstance(grid := self.formats[j], Logarithmic) and grid.bits < 8:
                values[j] = _forget(values[self.over.index(j)], values[j], grid.greatest(old_scales[j]))
        for i, j in self._pairs():
            # Over the partner before its rounding: the ratio is the update, and so keeps clear of that error.
            ratio = values[i] / _root(values[j])
            values[i] = select(is_positive(values[j]) & is_finite(ratio), ratio, 0.0)
        return values

    def _pairs(self) -> list[tuple[int, int]]:
        return [(i, j) for i, j in enumerate(self.over) if j is not None and self.formats[i].relative]

    def _pools(self) -> list[tuple[int, int, Pool]]:
        """The pairs that pool their bits. A partner does so with its first relative moment that can."""
        pools: dict[int, tuple[int, int, Pool]] = {}
        for i, j in self._pairs():
            if pool := POOLS.get((self.formats[i].name, self.formats[j].name)):
                pools.setdefault(j, (i, j, pool))
        return list(pools.values())

    def _unpooled(self) -> list[int]:
        return [i for i in range(len(self.formats)) if all(i not in pooled[:2] for pooled in self._pools())]


def _forget(signed: Array, partner: Array, greatest: Array) -> Array:
    """Zeroes a partner that gets no gradient once it is far below the block's greatest.

    A dead unit's second moment decays for ever, and would stretch its neighbours' few levels with it. A weight that is
    only quiet and seldom used must be spared: each time it left or came back, all would be rounded afresh.
    """
    # Any signed value but zero swamps the sum. That takes less than two comparisons do.
    return select(jnp.abs(signed) * 2.0**126 + partner < greatest * 2.0**-28, 0.0, partner)


def _noise(index: Array, step: Array, salt: Array) -> Noise:
    return Noise(element=dither(index, step, salt), block=block_dither(step, salt))


def _root(x: Array) -> Array:
    """Within 7% of the square root, for two integer operations."""
    return as_float((as_bits(x) >> 1) + 0x1FC00000)
