"""Leaves the codes of a moment alone in an update that leaves its value alone.

Under `MultiSteps` most updates do. Encoding it again each time would add rounding error with no decay to remove it.
"""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ..formats import EXACT
from ..formats.whole import WHOLE
from ..roles import Role
from ._moments import Parameter
from ._state import Moment


def dither_step(
    parameter: Parameter, old: Mapping[str, jax.Array], roles: Mapping[str, Role], step: jax.Array
) -> jax.Array:
    """The dither is most even over consecutive steps, so it should not move on in the idle ones."""
    clocks = {roles[moment.place].clock for moment in parameter.moments if moment.storage.format != EXACT.name}
    return jnp.asarray(old[clock]).astype(np.uint32) if len(clocks) == 1 and (clock := clocks.pop()) else step


def store_changes(
    parameter: Parameter,
    old: Mapping[str, jax.Array],
    new: dict[str, jax.Array],
    roles: Mapping[str, Role],
    step: jax.Array,
) -> list[Moment]:
    """The moments that hold the `new` values. Those that still have their `old` values keep their arrays."""
    units = _units([moment for moment in parameter.moments if moment.storage.format != EXACT.name])
    result = {moment.name: moment for moment in parameter.store(new, step)}
    for unit in units:
        kinds = {roles[moment.place].idle for moment in unit}
        if "" in kinds:
            continue
        # Rows are the least parts whose codes and scales are slices of their arrays. Those of `WHOLE` have none.
        by_row = "part" in kinds and not any(moment.storage.format in WHOLE for moment in unit)
        axes = tuple(range(len(parameter.layout.leading) if by_row else 0, len(parameter.layout.shape)))
        differs = functools.reduce(jnp.logical_or, [new[moment.place] != old[moment.place] for moment in unit])
        has_changed = jnp.max(differs.astype(np.float32), axes, keepdims=True) > 0  # Kernels reduce only floats.
        for moment in unit:
            pairs = zip(result[moment.name].arrays, moment.arrays)
            result[moment.name] = moment.holding(jnp.where(has_changed, fresh, kept) for fresh, kept in pairs)
    return list(result.values())


def _units(moments: list[Moment]) -> list[list[Moment]]:
    """Each moment with those that are stored over it. Their codes mean nothing apart."""
    units: dict[str, list[Moment]] = {}
    for moment in moments:
        units.setdefault(moment.storage.over or moment.name, []).append(moment)
    return list(units.values())
