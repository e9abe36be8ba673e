"""One update of the wrapped optimizer, from stored moments to stored moments."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from .. import trees
from ..formats import EXACT
from ..roles import Role, find_roles
from ..trees import PyTree
from ._checks import check_gradients, check_roles, check_storage
from ._feedback import Rerun, fed_back
from ._idle import dither_step, store_changes
from ._moments import Parameter
from ._names import boxed_like
from ._options import Config
from ._placement import split_like
from ._state import Moment, QuantizedState, read_groups, read_moments, write_moments
from ._survey import may_be_moment, read_update, widen


def update_moments(
    inner: optax.GradientTransformation,
    options: Config,
    grads: PyTree,
    state: QuantizedState,
    params: PyTree,
    extra: dict[str, Any],
    use_kernels: bool,
    is_adjustable: bool,
) -> tuple[PyTree, QuantizedState]:
    """The float32 updates, and the state with its new moments. With `use_kernels` it must run under `fuse`.

    `is_adjustable` says that decay rates which are not plain numbers may have risen since the formats were chosen.
    """
    parameters, old = load_moments(options, grads, state, params, use_kernels)
    groups = [list(parameter.moments) for parameter in parameters]
    start = boxed_like(state.inner, old, groups, grads)
    (updates, new), roles, rerun = _run(inner, groups, grads, start, params, extra)
    new = trees.with_leaves(new, map(keep_type, old.values(), jax.tree.leaves(new)))
    values = trees.by_name(new)
    stored, losses = [], []
    for parameter in parameters:
        if is_adjustable and any(roles[m.place].decay is None for m in parameter.moments if m.storage.over):
            parameter.expect_any_decay()
        if roles:
            parameter.expect_partners(roles)
        step = dither_step(parameter, old, roles, state.dither_step)
        group = store_changes(parameter, old, values, roles, step)
        check_roles(group, roles)
        stored += parameter.put_away(group)
        losses += parameter.losses(values, step)
    if rerun:
        updates = fed_back(rerun, old, losses, {place: role.decay for place, role in roles.items()})
    return updates, write_moments(state, new, stored)


def load_moments(
    options: Config, grads: PyTree, state: QuantizedState, params: PyTree, use_kernels: bool = True
) -> tuple[list[Parameter], dict[str, jax.Array]]:
    """Checks that the arguments belong together. Returns what is stored, and the wrapped state in float32, by path."""
    moments, gradients, weights = read_moments(state), trees.by_name(grads), trees.by_name(params)
    in_shard_map = bool(jax.sharding.get_abstract_mesh().manual_axes)
    check_gradients(moments, grads, params, in_shard_map)
    sizes = {path: group[0].storage.weights for path, group in moments.items()}
    check_storage(moments, options.requests(grads, sizes), options.block_size)

    groups = read_groups(state) if use_kernels else []
    parameters = [Parameter(group, options, _shard(group, gradients) if in_shard_map else None) for group in groups]
    values = trees.by_name(state.inner)
    for parameter in parameters:
        path = parameter.moments[0].path
        values |= split_like(parameter.load(), gradients.get(path), weights.get(path))
    return parameters, values


def _run(
    inner: optax.GradientTransformation,
    groups: list[list[Moment]],
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    extra: dict[str, Any],
) -> tuple[PyTree, dict[str, Role], Rerun | None]:
    """The updates, the new float32 state, and its roles in this very update if any of it is quantized.

    Last comes the means to run the update again, if a format needs that.
    """
    moments = [moment for group in groups for moment in group]
    if all(moment.storage.format == EXACT.name for moment in moments):
        return inner.update(widen(grads), state, widen(params), **extra), {}, None
    update = read_update(inner, grads, state, params, extra)
    starts: dict[str, float | None] = {place: 0.0 for place, x in trees.by_name(state).items() if may_be_moment(x)}
    starts |= {moment.place: None if moment.storage.why == "weights" else 0.0 for moment in moments}
    rerun = Rerun(update) if any(moment.storage.feeds_back for moment in moments) else None
    return rerun.result if rerun else update.run(), find_roles(update, starts), rerun


def _shard(group: list[Moment], gradients: dict[str, jax.Array]) -> tuple[int, ...] | None:
    """Inside shard_map, the shape of the part at hand. Moments of another shape than their parameter are not split."""
    storage, shape = group[0].storage, getattr(gradients.get(group[0].path), "shape", ())
    has_its_shape = len(shape) == len(storage.shape) and storage.weights == math.prod(storage.shape)
    return shape if has_its_shape or not storage.at else None


def keep_type(old: Any, new: Any) -> Any:
    """A float64 gradient or hyperparameter must not change the type of the state."""
    are_floats = all(jnp.issubdtype(jax.typeof(x).dtype, jnp.floating) for x in (old, new))
    return jnp.asarray(new, jax.typeof(old).dtype) if are_floats else new
