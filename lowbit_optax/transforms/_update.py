"""One update of the wrapped optimizer, from stored moments to stored moments."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from .. import _trees
from ._checks import check_gradients, check_storage
from ._moments import Parameter
from ._options import Options
from ._plan import widen
from ._state import QuantizedState, read_moments, write_moments


def update_moments(
    inner: optax.GradientTransformation,
    options: Options,
    grads: Any,
    state: QuantizedState,
    params: Any,
    extra: dict[str, Any],
    use_kernels: bool,
) -> tuple[Any, QuantizedState]:
    """The float32 updates, and the state with its new moments. With `use_kernels` it must run under `fuse`."""
    moments, gradients = read_moments(state), _trees.by_name(grads)
    in_shard_map = bool(jax.sharding.get_abstract_mesh().manual_axes)
    check_gradients(moments, grads, params, in_shard_map)
    sizes = {path: math.prod(group[0].storage.shape) for path, group in moments.items()}
    check_storage(moments, options.requests(grads, sizes), options.block_size)

    parameters = [
        Parameter(group, options, gradients[path].shape if in_shard_map else None)
        for path, group in moments.items()
        if use_kernels
    ]
    old = _trees.by_name(state.inner)
    for parameter in parameters:
        old |= parameter.load()
    updates, new = inner.update(widen(grads), _trees.with_leaves(state.inner, old.values()), widen(params), **extra)
    new = _trees.with_leaves(new, map(_keep_type, old.values(), jax.tree.leaves(new)))
    values = _trees.by_name(new)
    stored = [moment for parameter in parameters for moment in parameter.store(values, state.dither_step)]
    return updates, write_moments(state, new, stored)


def _keep_type(old: Any, new: Any) -> Any:
    """A float64 gradient or hyperparameter must not change the type of the state."""
    are_floats = all(jnp.issubdtype(jax.typeof(x).dtype, jnp.floating) for x in (old, new))
    return jnp.asarray(new, jax.typeof(old).dtype) if are_floats else new
