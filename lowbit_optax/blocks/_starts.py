"""Where each block lies in the whole array, for a program that is run on a part of it or on several at once."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ._layout import Layout


def block_starts(layout: Layout, part: Layout | None = None, corner: Sequence[jax.Array] = ()) -> jax.Array:
    """The operand that `Program.given_starts` adds: for all of `layout`, or for the `part` that begins at `corner`."""
    part = part or layout
    strides = [math.prod(layout.shape[axis + 1 :]) for axis in range(len(layout.shape))]
    starts = jnp.zeros(part.scales_shape, np.uint32)
    for axis, stride in enumerate([*strides[: len(part.leading)], part.block]):
        starts += lax.broadcasted_iota(np.uint32, part.scales_shape, axis) * np.uint32(stride % 2**32)
    for index, stride in zip(corner, strides):
        starts += index.astype(np.uint32) * np.uint32(stride % 2**32)
    return starts
