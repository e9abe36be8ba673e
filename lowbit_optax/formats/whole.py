"""Second moments that are scaled by statistics of each axis, and not block by block. Both are lpmm's."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .base import Format, Noise, clamp
from .dither import centred


@dataclasses.dataclass(frozen=True)
class _Sixteenths(Format):
    """A linear grid on (0, 1]. It has no zero, which would make the next step explode."""

    @property
    def scaled(self) -> bool:
        return False

    def decode(self, codes: Array, scale: Array) -> Array:
        return (codes + 1).astype(jnp.float32) * (1 / 16)

    def encode(self, values: Array, old_scale: Any, noise: Noise) -> tuple[Array, None]:
        return clamp(jnp.round(values * 16 - 1 + centred(noise.element)), 0.0, 15.0).astype(jnp.int32), None


class Rank1:
    """Each element as a 4-bit share of the least of its per-axis maxima."""

    shares: Format | None = _Sixteenths("rank1", 4)

    def shapes(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [tuple(size if i == axis else 1 for i, size in enumerate(shape)) for axis in range(len(shape))]

    def measure(self, moment: Array) -> list[Array]:
        axes = range(moment.ndim)
        return [moment.max(tuple(i for i in axes if i != axis), keepdims=True) for axis in axes]

    def expand(self, statistics: Sequence[Array]) -> Array:
        return functools.reduce(lax.min, statistics)


class Factored:
    """Only the means of the rows and of the columns, as Adafactor keeps."""

    shares: Format | None = None

    def shapes(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [(*shape[:-1], 1), (*shape[:-2], 1, shape[-1])]

    def measure(self, moment: Array) -> list[Array]:
        return [moment.mean(-1, keepdims=True), moment.mean(-2, keepdims=True)]

    def expand(self, statistics: Sequence[Array]) -> Array:
        rows, columns = statistics
        mean = rows.mean(-2, keepdims=True)
        return rows / jnp.where(mean > 0, mean, 1) * columns


WHOLE: dict[str, Rank1 | Factored] = {"rank1": Rank1(), "factored": Factored()}
