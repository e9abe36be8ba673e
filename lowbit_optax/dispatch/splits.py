"""Arithmetic on the ways in which an array can be split among devices."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import jax

from ..blocks import Layout

# For each axis of an array, the names of the mesh axes that split it, major first.
Split: TypeAlias = tuple[tuple[str, ...], ...]
# Into how many shards some mesh axes cut an array's axis.
Ways: TypeAlias = Callable[[Sequence[str]], int]


def split_of(spec: jax.P, rank: int) -> Split:
    entries = [*spec, *[None] * rank][:rank]
    return tuple(() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in entries)


def spec_of(split: Split) -> jax.P:
    rank = max((axis + 1 for axis, axes in enumerate(split) if axes), default=0)
    return jax.P(*(axes or None for axes in split[:rank]))


def ways_of(sizes: Mapping[str, int]) -> Ways:
    return lambda axes: math.prod(sizes[axis] for axis in axes)


def mesh_axes(split: Split) -> tuple[str, ...]:
    return sum(split, ())


def read(sharding: jax.NamedSharding, rank: int) -> tuple[Split, Ways]:
    return split_of(sharding.spec, rank), ways_of(sharding.mesh.shape)


def shards(split: Split, ways: Ways) -> int:
    return math.prod(ways([name]) for name in mesh_axes(split))


def shard_shape(shape: Sequence[int], split: Split, ways: Ways) -> tuple[int, ...]:
    return tuple(size // ways(axes) for size, axes in zip(shape, split))


def fit(shape: Sequence[int], split: Split, ways: Ways) -> Split:
    """`split` less the mesh axes that do not divide `shape`."""

    def dividing(size: int, axes: tuple[str, ...]) -> tuple[str, ...]:
        return dividing(size, axes[:-1]) if size % ways(axes) else axes

    return tuple(map(dividing, shape, split))


def uncut(layout: Layout, split: Split, ways: Ways) -> Split:
    """`split` less the mesh axes that cut through blocks."""
    first = len(layout.leading)
    axes = split[first]
    while ways(axes) > 1 and (layout.shape[first] % ways(axes) or layout.columns % (ways(axes) * layout.block)):
        axes = axes[:-1]
    return (*split[:first], axes, *(axes if ways(axes) == 1 else () for axes in split[first + 1 :]))


def by_rows(layout: Layout, split: Split, ways: Ways) -> Split:
    """`split` with the mesh axes that cut through blocks sharing out rows instead, if they divide any leading axis."""
    result = list(uncut(layout, split, ways))
    cutting = [name for name in mesh_axes(split) if name not in mesh_axes(tuple(result))]
    # The longest axis comes first, since the shortest is often that of stacked layers, which a scan slices.
    roomiest = sorted(range(len(layout.leading)), key=lambda axis: -layout.shape[axis] // ways(split[axis]))
    for name in cutting:
        for axis in roomiest:
            if layout.shape[axis] % ways([*result[axis], name]) == 0:
                result[axis] += (name,)
                break
    return tuple(result)


def spread(shape: Sequence[int], split: Split, ways: Ways) -> Split:
    """The mesh axes of `split` on whichever axes of `shape` they divide. The largest choose first."""
    result: list[tuple[str, ...]] = [() for _ in shape]
    homes = {name: axis for axis, names in enumerate(split) for name in names}
    for name in sorted(homes, key=lambda name: -ways([name])):
        for axis in sorted(range(len(shape)), key=lambda axis: (axis != homes[name], -shape[axis])):
            if shape[axis] % ways([*result[axis], name]) == 0:
                result[axis] += (name,)
                break
    return tuple(result)


def prime_factors(number: int) -> list[int]:
    """In rising order."""
    least = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return [least, *prime_factors(number // least)] if least else []
