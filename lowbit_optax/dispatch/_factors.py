"""Meshes whose axes have prime sizes, on which the most splits can be written."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, Sharding

from ..trees import PyTree
from .splits import Split, prime_factors, spec_of, split_of

_MARK = ".factor"  # in the names of a factored mesh's axes


def factored(sharding: NamedSharding, rank: int) -> NamedSharding:
    """The same sharding on a mesh of the same devices, with each axis taken apart into its prime factors."""
    mesh = sharding.mesh
    factors = {
        name: {f"{name}{_MARK}{i}": factor for i, factor in enumerate(prime_factors(size))}
        for name, size in mesh.shape.items()
    }
    sizes = {name: size for group in factors.values() for name, size in group.items()}
    shape, names, types = tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes)
    if isinstance(mesh, AbstractMesh):
        mesh = AbstractMesh(shape, names, types, abstract_device=mesh.abstract_device)
    else:
        mesh = Mesh(mesh.devices.reshape(shape), names, types)
    split = tuple(tuple(x for name in axes for x in factors[name]) for axes in split_of(sharding.spec, rank))
    return sharding.update(mesh=mesh, spec=spec_of(split))


def out_of_order(sharding: NamedSharding) -> NamedSharding:
    """An equally even sharding on a factored mesh, in which the factors of some axis are not in their own order.

    If they all are, `jit` takes a result so split to lie on the mesh that they came from, and raises.
    """
    split, sizes = split_of(sharding.spec, len(sharding.spec)), sharding.mesh.shape
    axes = {name: axis for axis, names in enumerate(split) for name in names}
    kin = [(a, b) for a, b in itertools.combinations(axes, 2) if a.rpartition(_MARK)[0] == b.rpartition(_MARK)[0]]
    pairs = [(a, b) for a, b in kin if sizes[a] == sizes[b]]
    if not pairs or any(list(sizes).index(a) > list(sizes).index(b) for a, b in kin):
        return sharding
    first, second = max(pairs, key=lambda pair: axes[pair[0]] != axes[pair[1]])
    swap = {first: second, second: first}
    return sharding.update(spec=spec_of(tuple(tuple(swap.get(name, name) for name in names) for names in split)))


def on_factored_meshes(new: PyTree, old: PyTree) -> PyTree:
    """`new` with each array on the factored mesh of the `old` one, if it has one. Most operations forget that mesh."""

    def restored(array: jax.Array, like: jax.Array) -> jax.Array:
        mesh = jax.typeof(like).sharding.mesh if isinstance(like, jax.core.Tracer) else None
        if mesh is None or mesh.empty or not all(_MARK in str(name) for name in mesh.axis_names):
            return array
        return lax.with_sharding_constraint(array, NamedSharding(mesh, jax.P(*[jax.P.UNCONSTRAINED] * array.ndim)))

    return jax.tree.map(restored, new, old)


def on_one_mesh(devices: tuple[jax.Device, ...], arrays: Sequence[jax.ShapeDtypeStruct]) -> tuple[Mesh, list[Split]]:
    """A mesh whose axes have prime sizes, and each array's split on it. If no such mesh fits, none is split."""
    for sizes in _orders(prime_factors(len(devices))):
        mesh = Mesh(np.reshape(np.array(devices), sizes), tuple(f"factor{i}" for i in range(len(sizes))))
        splits = [_split(mesh, array.sharding, array.ndim) for array in arrays]
        if None not in splits:
            return mesh, [split for split in splits if split is not None]
    return mesh, [((),) * array.ndim for array in arrays]


def _orders(factors: list[int]) -> Iterator[tuple[int, ...]]:
    if not factors:
        yield ()
    for i in map(factors.index, sorted(set(factors))):
        yield from ((factors[i], *rest) for rest in _orders(factors[:i] + factors[i + 1 :]))


@functools.lru_cache(maxsize=256)
def _split(mesh: Mesh, sharding: Sharding, rank: int) -> Split | None:
    """A step along a mesh axis moves the shard along the axis that it splits, and further if it is more major."""
    slices = sharding.devices_indices_map((mesh.size,) * rank)
    steps = {name: slices[mesh.devices.flat[math.prod(mesh.axis_sizes[i + 1 :])]] for i, name in enumerate(mesh.shape)}
    moves = [{name: step[axis].start for name, step in steps.items() if step[axis].start} for axis in range(rank)]
    split = tuple(tuple(sorted(move, key=move.__getitem__, reverse=True)) for move in moves)
    is_valid = sum(map(len, split)) == len(set().union(*split))
    return split if is_valid and NamedSharding(mesh, spec_of(split)).is_equivalent_to(sharding, rank) else None
