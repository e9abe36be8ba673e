"""A narrow signed average and its partner, splitting their bits where they are worth most."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from .base import select
from .centred import GAP_MASK, Centred, Scales
from .logarithmic import Logarithmic
from .ratio import NarrowRatio
from .ternary import Ternary


@dataclasses.dataclass(frozen=True)
class Pool:
    """Two codes counted as one number, whose low bits are stored as the first's and high bits as the second's.

    Number 0 is zero for both. The rest are `ratio.levels * partner code + ratio code - ratio.levels // 2`.
    """

    ratio: NarrowRatio | Ternary
    partner: Logarithmic | Centred

    def split(self, low: Array, high: Array) -> tuple[Array, Array]:
        """The ratio's and the partner's codes, from what is stored."""
        levels = self.ratio.levels
        number, factor = (low | (high << self.ratio.bits)) + levels // 2, 2**16 // levels + 1
        partner = (number * factor + levels // 2 * factor) >> 16  # Divides by `levels`, to the nearest.
        return select(partner > 0, number - partner * levels, 0), partner

    def join(self, ratio: Array, partner: Array) -> tuple[Array, Array]:
        """What to store for the two codes."""
        levels = self.ratio.levels
        number = jnp.maximum(partner * levels + ratio - levels // 2, 0)
        return number & (2**self.ratio.bits - 1), number >> self.ratio.bits

    def split_scales(self, first: Array, second: Array) -> tuple[Array, Any]:
        """The ratio's and the partner's scales, from the two stored words."""
        return first, second

    def join_scales(self, ratio: Array, partner: Any) -> tuple[Array, Array]:
        return ratio, partner

    def forget(self, signed: Array, partner: Array, old_scale: Any) -> Array:
        """Zeroes a partner that gets no gradient once it is far below the block's greatest.

        A dead unit's second moment decays for ever, and would stretch its neighbours' few levels with it. A weight
        that is only quiet and seldom used must be spared: each time it left or came back, all would be rounded afresh.
        """
        negligible = self.partner.greatest(old_scale) * 2.0**-28
        # Any signed value but zero swamps the sum. That takes less than two comparisons do.
        return select(jnp.abs(signed) * 2.0**126 + partner < negligible, 0.0, partner)


class _TernaryPool(Pool):
    """The partner needs more than a word of scales, and takes the low bits of the ratio's."""

    def split_scales(self, first: Array, second: Array) -> tuple[Array, Scales]:
        return first & ~GAP_MASK, Scales(second, first & GAP_MASK)

    def join_scales(self, ratio: Array, partner: Scales) -> tuple[Array, Array]:
        return ratio | partner.below, partner.word


_ratio4 = functools.partial(NarrowRatio, "ratio4", 4, pooled=True)

POOLS = {
    ("ratio4", "log4"): Pool(_ratio4(levels=21, fine=5), Logarithmic("log4", 4, levels=12)),
    ("ratio4", "log2"): Pool(_ratio4(levels=9, fine=2), Logarithmic("log2", 2, levels=7)),
    ("ratio2", "log2"): _TernaryPool(Ternary("ratio2", 2, relative=True, pooled=True), Centred()),
}
