"""Between our states and plain Optax's."""

from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import optax
from jax import lax

from .. import trees
from ..blocks import Layout
from ..dispatch import without_explicit_axes
from ..formats import EXACT
from ..formats.whole import WHOLE
from ..trees import Array, KeyPath, PyTree
from ._handover import is_ours
from ._moments import decode, encode
from ._placement import follow, sharding_of
from ._revive import revive
from ._sources import DITHER, RESIDUALS, Entry, list_entries, match
from ._state import Moment, QuantizedState, batch_shape, is_quantized, read_groups, write_moments
from ._survey import like_gradients


def dequantize(state: PyTree) -> PyTree:
    """The state that plain Optax would hold.

    Args:
        state: Any optimizer state. Ours may sit anywhere in it, as in a chain.

    Returns:
        The same tree, with each `QuantizedState` replaced by the wrapped optimizer's state in float32.

    Example:
        >>> import jax.numpy as jnp, lowbit_optax as lowbit
        >>> state = lowbit.adam(1e-3).init({"w": jnp.ones((64, 128))})
        >>> lowbit.dequantize(state)[0].nu["w"].dtype
        dtype('float32')
    """
    return jax.tree.map(lambda node: _dequantize(node) if is_quantized(node) else node, state, is_leaf=is_quantized)


def _dequantize(state: QuantizedState) -> PyTree:
    if batch_shape(state):
        return jax.vmap(_dequantize)(state)
    values = trees.by_name(state.inner)
    for moments in read_groups(state):
        values |= decode(moments)
    return trees.with_leaves(state.inner, values.values())


def import_state(tx: optax.GradientTransformation, optax_state: PyTree, params: PyTree) -> PyTree:
    """Carries a running job on under `tx`, in other formats or with other parameters.

    A parameter that is new or newly unfrozen starts as `tx.init` has it, and so does the end of an axis that has grown,
    such as a vocabulary's. The state of one that is now frozen or gone is left behind. Step counts go on.

    Args:
        tx: The optimizer to go on with, ours or plain Optax's.
        optax_state: The state of the same optimizer in plain Optax, or in any of our formats. One of ours is converted
            a parameter at a time, and keeps its rounding residuals if `tx` rounds in the same way. It may
            also be the nested dicts that a checkpoint library restores when it is given no target.
        params: The parameters to go on with.

    Returns:
        A state for `tx`, placed as `tx.init(params)` is.

    Example:
        >>> import jax.numpy as jnp, lowbit_optax as lowbit, optax
        >>> params = {"w": jnp.ones((64, 128))}
        >>> state = lowbit.import_state(lowbit.adamw(1e-3, bits=4), optax.adamw(1e-3).init(params), params)
        >>> grown = {"w": jnp.ones((80, 128)), "head": jnp.ones((128, 10))}
        >>> state = lowbit.import_state(lowbit.adamw(1e-3, bits=4), state, grown)
    """
    template = tx.init(params)
    old = list(list_entries(revive(optax_state, template)))
    sources = match(list(list_entries(template)), old, trees.by_name(like_gradients(params)).keys())
    return _import(template, sources, trees.ROOT)


def _import(template: PyTree, sources: Mapping[str, Entry], prefix: str, skipped: Collection[str] = ()) -> PyTree:
    """`template`, which lies at `prefix`, holding what `sources` has for all but the `skipped` paths."""

    def carried(keys: KeyPath, node: PyTree) -> PyTree:
        path = trees.join(prefix, trees.name(keys))
        if is_ours(node):
            return _import_ours(node, sources, path)
        if path not in sources or path in skipped:
            return node
        return jax.tree.map(lambda blank: _over(blank, _in_float32(sources[path])), node)

    return jax.tree.map_with_path(carried, template, is_leaf=lambda node: is_ours(node) or trees.is_box(node))


def _import_ours(template: PyTree, sources: Mapping[str, Entry], prefix: str) -> PyTree:
    step, residuals = (
        _import(part, sources, trees.join(prefix, name))
        for part, name in ((template.dither_step, DITHER), (template.residuals, RESIDUALS))
    )
    template = template._replace(dither_step=step, residuals=residuals)
    if not is_quantized(template):
        return template
    moments = [
        moment
        for group in read_groups(template)
        for moment in _import_group(group, [sources.get(trees.join(prefix, m.place)) for m in group], step)
    ]
    inner = _import(template.inner, sources, prefix, {trees.join(prefix, moment.place) for moment in moments})
    return write_moments(template, inner, moments)


def _import_group(group: list[Moment], found: list[Entry | None], step: jax.Array) -> list[Moment]:
    """One parameter's moments. They keep their codes if they can, since encoding them again would only add error."""
    sources = [source for source in found if source is not None]
    if not sources:
        return group
    stored = [source.moment for source in sources if source.moment and len(source.group) == len(group)]
    if len(stored) == len(group) and all(map(_has_the_same_blocks, group, stored)):
        return [new.holding(map(_over, new.arrays, old.arrays)) for new, old in zip(group, stored)]
    values = {moment.place: jnp.asarray(_in_float32(source)) for moment, source in zip(group, sources, strict=True)}
    if sources[0].shape != group[0].storage.shape:
        values = {place: _grown(blank, values[place]) for place, blank in decode(group).items()}
    is_exact = all(moment.storage.format == EXACT.name for moment in group)
    encoded = [m.holding([values[m.place]]) for m in group] if is_exact else encode(group, values, step)
    return [blank.holding(map(_over, blank.arrays, new.arrays)) for blank, new in zip(group, encoded)]


def _has_the_same_blocks(new: Moment, old: Moment) -> bool:
    """Whether `new` is stored as `old` is, but for more rows."""
    before, after = (Layout.of(moment.storage.shape, moment.storage.block or 1) for moment in (old, new))
    has_rows = new.storage.format not in WHOLE and before.shape[-before.axes :] == after.shape[-after.axes :]
    # A partner is named by its path, which a mask around the optimizer changes.
    first, second = (m.storage._replace(shape=(), over=m.storage.over.rpartition("/")[2]) for m in (old, new))
    return first == second and (before == after or has_rows)


def _in_float32(entry: Entry) -> Array:
    return decode(list(entry.group))[entry.moment.place] if entry.moment else entry.array


def _over(blank: Array, array: Array) -> Array:
    """A copy of `blank` that begins with `array`, so that donating it leaves the source whole."""
    if not isinstance(blank, jax.Array):
        return array
    if getattr(array, "dtype", None) != blank.dtype:
        array = jnp.asarray(array, blank.dtype)
    if array.shape != blank.shape:
        array = _grown(blank, array)
    if isinstance(blank, jax.core.Tracer):
        array = jax.device_put(array, jax.typeof(blank).memory_space)
        sharding = jax.typeof(blank).sharding
        return jax.sharding.reshard(array, sharding) if sharding.mesh.explicit_axes else array
    return jax.device_put(array, blank.sharding, may_alias=False) if blank.committed else jnp.array(array)


def _grown(blank: jax.Array, array: Array) -> jax.Array:
    blank = jax.device_put(blank, jax.memory.Space.Device)
    sharding = sharding_of(blank)
    array = jax.device_put(array, follow(sharding, array) if sharding else jax.memory.Space.Device)
    return _overlaid(blank, array)


@jax.jit
def _overlaid(blank: jax.Array, array: jax.Array) -> jax.Array:
    def overlay(arrays: list[jax.Array]) -> list[jax.Array]:
        return [lax.dynamic_update_slice(arrays[0], arrays[1], [0] * blank.ndim)]

    return without_explicit_axes(overlay, [blank, array], [jax.typeof(blank).sharding.spec])[0]
