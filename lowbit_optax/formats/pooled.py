"""A narrow signed average and its partner, splitting their bits where they are worth most."""

import dataclasses
import functools
from typing import Any

import numpy as np
from jax import Array

from .base import MAGNITUDE, SIGN, Noise, is_any_set, select
from .centred import GAP_MASK, Centred, Scales
from .logarithmic import Logarithmic
from .ratio import NarrowRatio
from .ternary import Ternary

_NO_HALF_IS_ZERO = SIGN  # In the ratio's scale word. Blocks that earlier versions wrote lack it, and may have one.


@dataclasses.dataclass(frozen=True)
class Pool:
    """Two codes counted as one number, whose low bits are stored as the first's and high bits as the second's.

    Number 0 is zero for both. The rest are `ratio.levels * partner code + ratio code - ratio.levels // 2`.

    Users reset a moment by zeroing its array, which here takes half of each number. No block that is in use has
    either half all zero, so that can be seen, and read as what was meant.
    """

    ratio: NarrowRatio | Ternary
    partner: Any  # A Logarithmic, or with a Ternary a Centred.
    flat_gap: int = 1023  # Up to this gap in the partner's word, its values are as one, and none has a high half of 0.

    def decode(self, low: Array, high: Array, first: Array, second: Array) -> tuple[Array, Array]:
        """The ratio and the partner, from their stored codes and scale words."""
        levels, bits = self.ratio.levels, self.ratio.bits
        has_ratio, has_partner = (is_any_set(half) | (first >= 0) for half in (low, high))
        # Without its low bits, a number is taken to be in the middle of those that it may have been.
        is_unsure = ~has_ratio & has_partner & (second & GAP_MASK > self.flat_gap)
        number, factor = (low | (high << bits)) + levels // 2, np.int32(2**16 // levels + 1)
        offset = select(is_unsure, (levels // 2 + (2**bits - 1) // 2) * factor, levels // 2 * factor)
        partner = (number * select(has_partner, factor, 0) + offset) >> 16  # Divides by `levels`, to the nearest.
        ratio = select(partner > 0, number - partner * levels, 0)
        ratio_scale, partner_scale = self.split_scales(first & MAGNITUDE, second)
        return self.ratio.decode(ratio, select(has_ratio, ratio_scale, 0)), self.partner.decode(partner, partner_scale)

    def encode(self, ratios: Array, partners: Array, first: Array, second: Array, noise: Noise) -> tuple[Array, ...]:
        """What `decode` takes. A ratio must be zero where its partner is."""
        levels, bits, numbers = self.ratio.levels, self.ratio.bits, 2 ** (self.ratio.bits + self.partner.bits)
        zero = levels // 2 * pow(levels, -1, numbers) % numbers  # The partner's code that wraps around to number 0.
        ratio, ratio_scale = self.ratio.encode(ratios, first, noise)
        partner, partner_scale = self.partner.encode(partners, self.split_scales(first, second)[1], noise, zero)
        number = partner * levels + (ratio - levels // 2)
        first, second = self.join_scales(ratio_scale, partner_scale)
        return number & (2**bits - 1), (number >> bits) & (2**self.partner.bits - 1), first | _NO_HALF_IS_ZERO, second

    def split_scales(self, first: Array, second: Array) -> tuple[Array, Any]:
        """The ratio's and the partner's scales, from the two stored words."""
        return first, second

    def join_scales(self, ratio: Array, partner: Any) -> tuple[Array, Array]:
        return ratio, partner

    def greatest(self, first: Array, second: Array) -> Array:
        """The partner's greatest value, from the stored scale words."""
        return self.partner.greatest(self.split_scales(first, second)[1])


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
    ("ratio2", "log2"): _TernaryPool(Ternary("ratio2", 2, relative=True, pooled=True), Centred(), flat_gap=0),
}
