"""Builds the first state, without ever holding the moments in float32."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .. import trees
from ..blocks import Layout
from ..formats import EXACT
from ..trees import PyTree
from ._evenness import Evenness, placed_share
from ._moments import encode, layout_of
from ._names import name_axes
from ._options import Config
from ._placement import blocks_of, full, sharding_of
from ._plan import Plan
from ._state import Moment, QuantizedState, grouped
from ._survey import like_gradients, widen


def initial_state(inner: optax.GradientTransformation, plan: Plan, options: Config, params: PyTree) -> QuantizedState:
    weights = trees.by_name(like_gradients(params))
    types = trees.by_name(plan.inner)
    filled = {m.place for m in plan.moments if plan.fills[m.place] is not None}

    @jax.jit  # Compiling drops the arrays that are not asked for.
    def others(arrays: dict[str, jax.Array]) -> dict[str, Any]:
        tree = trees.with_leaves(params, (trees.by_name(params) | arrays).values())
        state = trees.by_name(inner.init(widen(tree)))
        return {place: jnp.array(x, types[place].dtype) for place, x in state.items() if place not in filled}

    values = others({path: x for path, x in trees.by_name(params).items() if isinstance(x, jax.Array | np.ndarray)})
    likes = trees.boxes(plan.inner)
    boxes = {place: trees.rebox(likes[place], value) for place, value in values.items()}
    scales: dict[str, Any] = collections.defaultdict(lambda: collections.defaultdict(dict))
    evenness = Evenness()
    for group in grouped(plan.moments):
        path, type = group[0].path, types[group[0].place]
        like = weights[path] if getattr(weights.get(path), "shape", None) == type.shape else type
        # Inside shard_map the shards are all there is to place.
        layout = blocks_of(group) if like.shape == group[0].storage.shape else None
        for moment in _initial_moments(group, like, layout, plan.fills, values):
            arrays = jax.device_put(moment.arrays, jax.memory.Space.Host) if options.offload else moment.arrays
            named = [name_axes(likes[moment.place], like, x, layout, is_codes=i == 0) for i, x in enumerate(arrays)]
            for array, (_, share, cause) in zip(arrays, named):
                evenness.add(path, share or placed_share(array, sharding_of(like), sharding_of(array)), cause)
            boxes[moment.place], *rest = (x.box for x in named)
            entry = {str(i): x for i, x in enumerate(rest)} if len(rest) > 1 else rest[0] if rest else None
            scales[moment.name][moment.storage.key][path] = entry
    evenness.warn()
    state = trees.with_boxes(plan.inner, (boxes[place] for place in types))
    return QuantizedState(jnp.zeros((), np.uint32), state, {name: dict(groups) for name, groups in scales.items()}, {})


def _initial_moments(
    group: list[Moment], param: jax.Array, blocks: Layout | None, fills: dict[str, Any], values: dict[str, jax.Array]
) -> list[Moment]:
    """`param` is what they are shaped and placed like."""
    layout = layout_of(group)._replace(shape=param.shape)
    as_float = jax.ShapeDtypeStruct(param.shape, np.float32)

    def exactly(moment: Moment) -> jax.Array:
        return values[moment.place] if fills[moment.place] is None else full(param, fills[moment.place], as_float)

    # Every format stores zero as zeros.
    moments = [
        m.holding(
            [exactly(m)]
            if m.storage.format == EXACT.name
            else [full(param, 0, t, blocks) for t in m.storage.types(layout)]
        )
        for m in group
    ]
    if all(m.storage.format == EXACT.name or fills[m.place] == 0 for m in group):
        return moments
    return encode(moments, {moment.place: exactly(moment) for moment in group}, np.uint32(0))
