"""Puts each array of state on its parameter's devices, with an even share on each."""

import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, Sharding
from jax.typing import ArrayLike

from ..blocks import Layout
from ..dispatch import factored, out_of_order, splits
from ..dispatch.splits import Split, Ways, mesh_axes
from ..formats.whole import WHOLE
from ..trees import Shaped
from ._state import Moment

_WORTH_FACTORING = 4  # A second mesh has a price, so it must divide the scales this many times further.


def blocks_of(group: Sequence[Moment]) -> Layout | None:
    """How one parameter's moments are cut into blocks, if they are, and if their codes can lie apart from it."""
    block = max(moment.storage.block for moment in group)
    is_whole = any(moment.storage.format in WHOLE for moment in group)
    return Layout.of(group[0].storage.shape, block) if block and not is_whole else None


def state_split(split: Split, ways: Ways, array: Shaped, layout: Layout | None) -> Split:
    """The split of an array of state, from its parameter's. Codes and scales lie in whole blocks where they can."""
    choices = [splits.fit(array.shape, split, ways)]
    if np.issubdtype(array.dtype, np.integer):
        rows = [splits.by_rows(layout, split, ways)] if layout else []
        choices = [*rows, *choices, splits.spread(array.shape, split, ways)]
    return max(choices, key=lambda choice: splits.shards(choice, ways))


def follow(sharding: Sharding, array: Shaped, layout: Layout | None = None) -> Sharding:
    """The sharding of an array of state, from that of its parameter, which has its rank."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    if layout and sharding.mesh.are_all_axes_auto and np.issubdtype(array.dtype, np.integer):
        finer = factored(sharding, array.ndim)
        if _shards_by_rows(finer, layout) >= _WORTH_FACTORING * _shards_by_rows(sharding, layout):
            placed = _follow(finer, array, layout)
            return sharding if placed == finer else out_of_order(placed)
    return _follow(sharding, array, layout)


def _follow(sharding: NamedSharding, array: Shaped, layout: Layout | None) -> NamedSharding:
    split, ways = splits.read(sharding, array.ndim)
    explicit = sharding.mesh.explicit_axes

    def lasting(axes: Sequence[str]) -> int:
        """JAX drops an Auto axis that comes before an Explicit one, so such a split must fit no axis."""
        is_lost = any(major not in explicit and minor in explicit for major, minor in itertools.pairwise(axes))
        return array.size + 1 if is_lost and tuple(axes) not in split else ways(axes)

    return sharding.update(spec=splits.spec_of(state_split(split, lasting, array, layout)))


def _shards_by_rows(sharding: NamedSharding, layout: Layout) -> int:
    split, ways = splits.read(sharding, len(layout.shape))
    return splits.shards(splits.by_rows(layout, split, ways), ways)


def sharding_of(param: Shaped) -> Sharding | None:
    """What can be seen of a parameter's sharding: all of it outside `jit`, and its Explicit axes inside."""
    is_eager = not any(isinstance(x, jax.core.Tracer) for x in (param, lax.full((), 0)))
    if is_eager and isinstance(param, jax.Array) and param.committed:
        return param.sharding
    sharding = jax.typeof(param).sharding
    return sharding if any(sharding.spec) else None


def full(param: Shaped, fill: ArrayLike, type: Shaped, layout: Layout | None = None) -> jax.Array:
    """A new array of the shape and dtype of `type`, on `param`'s devices. Codes and scales need their `layout`."""
    sharding = sharding_of(param)
    value = np.asarray(fill).astype(type.dtype)
    array = lax.full(type.shape, value, sharding=sharding and follow(sharding, type, layout))
    varying = tuple(jax.typeof(param).manual_axis_type.varying)
    return lax.pcast(array, varying, to="varying") if varying else array


def split_like(moments: dict[str, jax.Array], *likes: Shaped | None) -> dict[str, jax.Array]:
    """One parameter's decoded moments, typed as its weight or gradient if Explicit axes split its codes otherwise."""
    shape = next(iter(moments.values())).shape
    types = [jax.typeof(x).sharding for x in (*likes, *moments.values()) if getattr(x, "shape", None) == shape]
    # Codes only ever have mesh axes moved off their last axes.
    wanted = max(types, key=lambda sharding: [*map(len, reversed(splits.split_of(sharding.spec, len(shape))))])
    new = splits.split_of(wanted.spec, len(shape))

    def retyped(moment: jax.Array) -> jax.Array:
        old = splits.split_of(jax.typeof(moment).sharding.spec, len(shape))
        is_moved = any(name in mesh_axes(new) and name not in here for axes, here in zip(old, new) for name in axes)
        return jax.sharding.reshard(moment, wanted) if is_moved else moment

    return {place: retyped(moment) for place, moment in moments.items()}


def split_as(rows: jax.Array, stored: jax.Array) -> jax.Array:
    """A value for each row, with the type that lets it broadcast against codes or scales on Explicit axes."""
    own, sharding = (jax.typeof(x).sharding for x in (rows, stored))
    if not any(own.spec):
        return rows
    split = splits.fit(rows.shape, *splits.read(sharding, rows.ndim))
    is_alike = split == splits.split_of(own.spec, rows.ndim)
    return rows if is_alike else jax.sharding.reshard(rows, sharding.update(spec=splits.spec_of(split)))


def whole_shape(param: jax.Array) -> tuple[int, ...]:
    """The parameter's shape. Inside shard_map, that of its shards stacked along the first axis."""
    aval = jax.typeof(param)
    shards = math.prod(aval.sharding.mesh.shape[axis] for axis in aval.manual_axis_type.varying)
    return (aval.shape[0] * shards, *aval.shape[1:])
