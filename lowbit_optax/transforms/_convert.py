"""Between our states and plain Optax's."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .. import trees
from ..formats import EXACT
from ..trees import PyTree
from ._handover import is_ours
from ._moments import decode, encode
from ._revive import revive
from ._state import Moment, QuantizedState, batch_shape, is_quantized, read_groups, write_moments


def dequantize(state: PyTree) -> PyTree:
    """The state that plain Optax would hold.

    Args:
        state: PyTree optimizer state. Ours may sit anywhere in it, as in a chain.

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
    """Carries a running job on under `tx`.

    Args:
        tx: The optimizer to go on with.
        optax_state: The state of the same optimizer in plain Optax, or in any of our formats. One of ours is converted
            a parameter at a time, and keeps its rounding residuals if `tx` rounds in the same way. It may
            also be the nested dicts that a checkpoint library restores when it is given no target.
        params: The parameters.

    Returns:
        A state for `tx`.

    Example:
        >>> import jax.numpy as jnp, lowbit_optax as lowbit, optax
        >>> params = {"w": jnp.ones((64, 128))}
        >>> state = lowbit.import_state(lowbit.adamw(1e-3, bits=4), optax.adamw(1e-3).init(params), params)
    """
    template = tx.init(params)
    structure: Any
    nodes, structure = jax.tree.flatten_with_path(template, is_leaf=is_ours)
    try:
        sources = structure.flatten_up_to(revive(optax_state, template))
    except ValueError as error:
        raise ValueError(f"The state to import is not from the optimizer that tx wraps: {error}") from None
    return structure.unflatten(_import(trees.name(keys), node, source) for (keys, node), source in zip(nodes, sources))


def _import(path: str, template: PyTree, source: PyTree) -> PyTree:
    if not is_ours(template):
        return _like(path, template, dequantize(source))
    if is_ours(source):
        template = template._replace(dither_step=jnp.array(source.dither_step))
        if trees.by_name(source.residuals).keys() == trees.by_name(template.residuals).keys():
            residuals = map(_placed, jax.tree.leaves(template.residuals), jax.tree.leaves(source.residuals))
            template = template._replace(residuals=trees.with_leaves(template.residuals, residuals))
    return _import_moments(template, source) if is_quantized(template) else template


def _import_moments(template: QuantizedState, source: PyTree) -> QuantizedState:
    stored = {m.place: group for group in read_groups(source) for m in group} if is_quantized(source) else {}
    given, blank = trees.by_name(source.inner if is_quantized(source) else source), trees.by_name(template.inner)
    if misfits := given.keys() ^ blank.keys():
        place = min(misfits)
        fault = "has no" if place in blank else "has no use in tx for its"
        raise ValueError(f"The state to import {fault} {place!r}. It must come from the optimizer that tx wraps.")
    moments: list[Moment] = []

    def in_float32(places: Iterable[str]) -> dict[str, Any]:
        values: dict[str, jax.Array] = {}
        for place in places:
            if place not in values:
                values |= decode(stored[place]) if place in stored else {place: given[place]}
        return values

    for group in read_groups(template):
        new = stored.get(group[0].place, [])
        if [m.storage for m in group] != [m.storage for m in new]:  # Otherwise encoding would only add error.
            values = in_float32(moment.place for moment in group)
            for moment in group:
                _check_shape(moment.place, moment.storage.shape, values[moment.place])
            is_exact = all(moment.storage.format == EXACT.name for moment in group)
            new = (
                [m.holding([values[m.place]]) for m in group]
                if is_exact
                else encode(group, values, template.dither_step)
            )
        moments += [old.holding(map(_placed, old.arrays, moment.arrays)) for old, moment in zip(group, new)]
    done = {moment.place for moment in moments}
    values = in_float32(blank.keys() - done)
    rest = [array if place in done else _like(place, array, values[place]) for place, array in blank.items()]
    return write_moments(template, trees.with_leaves(template.inner, rest), moments)


def _like(path: str, template: PyTree, array: jax.Array) -> Any:
    _check_shape(path, np.shape(template), array)
    return _placed(template, array) if isinstance(template, jax.Array) else array


def _placed(template: jax.Array, array: jax.Array) -> jax.Array:
    """A copy of `array` of the template's type and in its place, so that donating it leaves the source whole."""
    if array is not None and getattr(array, "dtype", None) != template.dtype:
        array = jnp.asarray(array, template.dtype)
    if isinstance(template, jax.core.Tracer):
        return jax.device_put(array, jax.typeof(template).memory_space)
    return jax.device_put(array, template.sharding, may_alias=False) if template.committed else jnp.array(array)


def _check_shape(path: str, shape: tuple[int, ...], array: jax.Array) -> None:
    if np.shape(array) != shape:
        raise ValueError(f"The state to import has shape {np.shape(array)} at {path!r}, where tx needs {shape}.")
