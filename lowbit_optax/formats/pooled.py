"""A narrow signed average and its partner, splitting their bits where they are worth most."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array

from .base import select
from .logarithmic import Logarithmic
from .ratio import NarrowRatio


@dataclasses.dataclass(frozen=True)
class Pool:
    """Two codes counted as one number, whose low bits are stored as the first's and high bits as the second's.

    Number 0 is zero for both. The rest are `1 + ratio code + ratio.levels * (partner code - 1)`.
    """

    ratio: NarrowRatio
    partner: Logarithmic

    def split(self, low: Array, high: Array) -> tuple[Array, Array]:
        """The ratio's and the partner's codes, from what is stored."""
        levels = self.ratio.levels
        number = (low | (high << self.ratio.bits)) + (levels - 1)
        partner = (number * (2**16 // levels + 1)) >> 16  # Divides by `levels`.
        return select(partner > 0, number - partner * levels, levels // 2), partner

    def join(self, ratio: Array, partner: Array) -> tuple[Array, Array]:
        """What to store for the two codes."""
        levels = self.ratio.levels
        number = jnp.maximum(partner * levels + ratio - (levels - 1), 0)
        return number & (2**self.ratio.bits - 1), number >> self.ratio.bits

    def forget(self, signed: Array, partner: Array, old_scale: Array) -> Array:
        """Zeroes a partner that gets no gradient once it is far below the block's greatest.

        A dead unit's second moment decays for ever, and would stretch its neighbours' few levels with it. A weight
        that is only quiet and seldom used must be spared: each time it left or came back, all would be rounded afresh.
        """
        negligible = self.partner.greatest(old_scale) * 2.0**-28
        return select((signed == 0) & (partner < negligible), 0.0, partner)


_ratio4 = functools.partial(NarrowRatio, "ratio4", 4, pooled=True)

POOLS = {
    ("ratio4", "log4"): Pool(_ratio4(levels=21, fine=5), Logarithmic("log4", 4, levels=12)),
    ("ratio4", "log2"): Pool(_ratio4(levels=9, fine=2), Logarithmic("log2", 2, levels=7)),
}
