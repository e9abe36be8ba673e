"""Puts each array of state where its parameter is."""

import math
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from ..dispatch import split_of


def fit(sharding: Any, shape: tuple[int, ...]) -> Any:
    """A parameter's sharding or spec for an array of its rank, less the mesh axes that do not divide that array."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    spec = []
    for size, axes in zip(shape, split_of(sharding.spec)):
        while size % math.prod(sharding.mesh.shape[axis] for axis in axes):
            axes = axes[:-1]
        spec.append(axes or None)
    return sharding.update(spec=jax.P(*spec))


def full(param: jax.Array, fill: Any, type: Any) -> jax.Array:
    """A new array of the shape and dtype of `type`, split as `param` is."""
    aval = jax.typeof(param)
    is_eager = not any(isinstance(x, jax.core.Tracer) for x in (param, lax.full((), 0)))
    if is_eager and isinstance(param, jax.Array) and param.committed:
        sharding = fit(param.sharding, type.shape)
    else:
        sharding = fit(aval.sharding, type.shape) if any(aval.sharding.spec) else None
    array = lax.full(type.shape, np.asarray(fill).astype(type.dtype), sharding=sharding)
    varying = tuple(aval.manual_axis_type.varying)
    return lax.pcast(array, varying, to="varying") if varying else array


def whole_shape(param: jax.Array) -> tuple[int, ...]:
    """The parameter's shape. Inside shard_map, that of its shards stacked along the first axis."""
    aval = jax.typeof(param)
    shards = math.prod(aval.sharding.mesh.shape[axis] for axis in aval.manual_axis_type.varying)
    return (aval.shape[0] * shards, *aval.shape[1:])
