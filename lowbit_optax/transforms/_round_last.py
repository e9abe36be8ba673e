"""A step on 16-bit weights: the whole chain in float32, and then one rounding."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.core import ShapedArray

from .. import fusion, trees
from ..trees import KeyPath, PyTree
from ._halves import is_half, rounded
from ._handover import Handover, is_ours, map_residuals, our_parts, without_handover
from ._rounding import Rounding, fresh_noise


def has_weights_to_round(params: PyTree, state: PyTree) -> bool:
    parts = our_parts(state)
    return bool(parts) and (any(map(is_half, jax.tree.leaves(params))) or any(part.residuals for part in parts))


def update_and_round(
    update: Callable[[Any], tuple[Any, Any]], grads: PyTree, state: PyTree, params: PyTree
) -> tuple[PyTree, PyTree]:
    """The new parameters and state. `update` takes the state. Runs under `fuse`."""
    weights = trees.by_name(params)
    places = _places(params)
    handover = Handover({known: np.shape(weights[path]) for known, path in places.items()})
    with handover.offered_to(state) as offered:
        graph, _, structure = fusion.trace(lambda: update(offered), differentiable=True)()
    updates, new = structure.unflatten(fusion.in_float32(graph))
    _, types = structure.unflatten(graph.avals[value] for value in graph.outputs)
    traced = trees.by_name(structure.unflatten(graph.outputs)[0])
    frozen = {path for path, value in traced.items() if graph.fill(value) == 0}

    step = functools.reduce(operator.add, (part.dither_step for part in our_parts(state)))
    noise = _WeightNoise(step, _shared_gradients(graph, grads))
    new = map_residuals(without_handover, _round_state(new, types, noise))

    moved, changes = trees.by_name(optax.apply_updates(params, updates)), trees.by_name(updates)
    for path, (rounding, known) in _roundings(handover, weights, places).items():
        weight, change = jnp.asarray(weights[path]), jnp.asarray(changes[path], np.float32)
        if rounding.residual_type:
            # `new` is this function's own tree, so its dictionaries can be written to.
            groups = [part.residuals.get(rounding.key, {}) for part in our_parts(new)]
            group = next(group for group in reversed(groups) if known in group)
            target, group[known] = rounding.compensate(weight, change, group[known], noise(path, weight, change))
            moved[path] = target.astype(weight.dtype)
        elif rounding.mode == "stochastic" and path not in frozen:
            moved[path] = rounded(weight.astype(np.float32) + change, noise(path, weight, change), weight.dtype)
    return trees.with_leaves(params, moved.values()), new


@dataclasses.dataclass
class _WeightNoise:
    """The noise for each array that a step rounds."""

    step: jax.Array
    gradients: dict[str, jax.Array]

    def __call__(self, path: str, like: jax.Array, otherwise: jax.Array) -> jax.Array:
        """It is stirred by the gradient whose path ends `path`, which every back end sees alike, or by `otherwise`."""
        names = path.split("/")
        endings = [*("/".join(names[first:]) for first in range(len(names))), trees.ROOT]
        found = (self.gradients[ending] for ending in endings if ending in self.gradients)
        source = next((gradient for gradient in found if np.shape(gradient) == like.shape), otherwise)
        return fresh_noise(like, source, self.step, path)


def _places(params: PyTree) -> dict[str, str]:
    """Each weight's path, by the paths that a transformation may know it by. Under lookahead it sees the fast ones."""
    fast = trees.by_name(params.fast) if isinstance(params, optax.LookaheadParams) else ()
    return {path: trees.join("fast", path) for path in fast} | {path: path for path in trees.by_name(params)}


def _shared_gradients(graph: fusion.Graph, grads: PyTree) -> dict[str, Any]:
    """The gradients that noise may depend on. One that the chain ignores need never be computed."""
    if graph.communicates:  # Replicas that average their gradients within the chain have only its results in common.
        return {}
    read = set(map(id, graph.captured.values()))
    return {path: gradient for path, gradient in trees.by_name(grads).items() if id(gradient) in read}


def _roundings(
    handover: Handover, weights: dict[str, jax.Array], places: dict[str, str]
) -> dict[str, tuple[Rounding, str]]:
    """How each weight is rounded, and the path of its residual. The last request holds, but residuals come first."""
    halves = [path for path, weight in weights.items() if is_half(weight)]
    chosen = {path: (Rounding("stochastic"), path) for path in halves}
    for rounding, paths in sorted(handover.requests, key=lambda request: bool(request[0].residual_type)):
        if rounding.residual_type:
            chosen |= {places[path]: (rounding, path) for path in paths}
        elif rounding.is_asked_for:  # Inside a wrapper that renames the weights, a path may stand for any of them.
            chosen |= {path: (rounding, path) for path in (paths if weights.keys() >= set(paths) else halves)}
    return chosen


def _round_state(state: PyTree, types: PyTree, noise: _WeightNoise) -> PyTree:
    """Optax's own parts of a chain keep 16-bit state for 16-bit weights, such as schedule-free's copy of them."""

    def narrowed(keys: KeyPath, array: jax.Array, aval: ShapedArray) -> Any:
        if is_ours(array):
            return jax.tree.map(lambda x, aval: x.astype(aval.dtype) if is_half(aval) else x, array, aval)
        if jax.typeof(array).dtype == aval.dtype:
            return array
        return rounded(array, noise(trees.name(keys), array, array), aval.dtype)

    return jax.tree.map_with_path(narrowed, state, types, is_leaf=is_ours)
