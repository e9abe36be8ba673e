"""What the options ask for one parameter."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
import torch

from ...dispatch import Implementation
from ...transforms import STABLE_EMBEDDING, Config, Label, WeightRounding, Width
from .._tensors import FLOATS

OPTIONS = tuple(field.name for field in dataclasses.fields(Config))
BY_TYPE = "dtype"  # the reason for complex and float64 weights


class Setting(NamedTuple):
    """The options that decide a parameter's kernels. `bits` is a width, or pairs of a moment and its width."""

    bits: Width | tuple[tuple[str, Width], ...]
    exact: bool
    block_size: int
    weight_rounding: WeightRounding | None
    implementation: Implementation | None

    @classmethod
    def of(cls, config: Config, label: Label, exact: bool) -> "Setting":
        bits = tuple(sorted(label.items())) if isinstance(label, Mapping) else label
        return cls(bits, exact, config.block_size, config.weight_rounding, config.implementation)

    @property
    def label(self) -> Label:
        return dict(self.bits) if isinstance(self.bits, tuple) else self.bits

    @property
    def widths(self) -> list[Width]:
        return [width for _, width in self.bits] if isinstance(self.bits, tuple) else [self.bits]


class Entry(NamedTuple):
    """One parameter of an optimizer. Its size and type are no part of this, since they may change.

    Attributes:
        name: Its name, or its position if it was given none.
        position: Its place among all the optimizer's parameters.
        axes: How many it had when it was named, or None if it has taken the place of several parameters.
        asked: Its options. `exact` is what `full_precision` says.
        is_stable: Whether it is the weight of a `StableEmbedding`.
    """

    name: str
    position: int
    axes: int | None
    asked: Setting
    is_stable: bool
    min_size: int
    offload: bool

    def reason(self, param: torch.Tensor) -> str:
        """Why its state is not quantized whatever `bits` says, or ""."""
        if param.dtype not in FLOATS:
            return BY_TYPE
        return _overruled_by(param.numel(), self.min_size, self.asked.exact, self.is_stable)

    def setting(self, param: torch.Tensor) -> Setting:
        return self.asked._replace(exact=bool(self.reason(param)))


@functools.lru_cache(maxsize=4096)
def _overruled_by(size: int, min_size: int, is_exact: bool, is_stable: bool) -> str:
    path = STABLE_EMBEDDING if is_stable else "weight"
    config = Config(full_precision=is_exact, min_size=min_size)
    return config.requests({path: jax.ShapeDtypeStruct((size,), np.float32)}, {path: size})[path].overruled_by
