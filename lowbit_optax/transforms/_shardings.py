"""The state's shardings, from the parameters'."""

import warnings
from typing import Any

import jax
import optax
from jax.sharding import NamedSharding

from .. import trees
from ..blocks import Layout
from ..trees import PyTree
from ._evenness import Evenness, UnevenStateWarning, placed_share
from ._handover import our_parts
from ._placement import blocks_of, follow
from ._state import is_quantized, read_groups


def state_shardings(tx: optax.GradientTransformation, params: PyTree, shardings: PyTree = None) -> PyTree:
    """A sharding for each array of `tx`'s state, for `jit(tx.init, out_shardings=...)` and for restoring.

    Whatever follows a parameter is spread evenly over the devices that split it, and the rest is replicated. Where a
    split cuts through blocks, codes and scales are split along other axes than the parameter. Offloaded arrays get
    shardings in pinned host memory.

    Args:
        tx: Any Optax transformation.
        params: The parameters, or their `jax.ShapeDtypeStruct`s.
        shardings: A tree of `NamedSharding`s like `params`, or a prefix of one. By default, those that `params` have.

    Returns:
        A tree like the state. For `shard_map`, take each one's `spec`.

    Example:
        >>> import jax, jax.numpy as jnp, lowbit_optax as lowbit
        >>> tx, params = lowbit.adamw(1e-3), {"w": jnp.ones((64, 128))}
        >>> rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
        >>> state = jax.jit(tx.init, out_shardings=lowbit.state_shardings(tx, params, rows))(params)
    """
    bare = trees.unbox(params)
    if shardings is None:
        shardings = jax.tree.map(lambda x: getattr(x, "sharding", None), bare)
    spread = jax.tree.broadcast(trees.unbox(shardings), bare, is_leaf=lambda node: node is None)
    by_path: dict[Any, Any] = {path: s for path, s in trees.by_name(spread).items() if isinstance(s, NamedSharding)}
    if not by_path:
        raise ValueError("No parameter has a NamedSharding. Pass shardings, or place the parameters on a mesh first.")
    replicated = NamedSharding(next(iter(by_path.values())).mesh, jax.P())
    shapes = {path: getattr(x, "shape", None) for path, x in trees.by_name(bare).items()}
    with warnings.catch_warnings(action="ignore", category=UnevenStateWarning):  # It is about what this replaces.
        trace = jax.make_jaxpr(tx.init, return_shape=True)
        jaxpr, state = trace(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params))

    owners, evenness = _owners(state, shapes), Evenness()
    result = []
    for (keys, _), array, aval in zip(trees.entries(state), jax.tree.leaves(state), jaxpr.out_avals):
        tails = (trees.name(keys[cut:]) for cut in range(len(keys) + 1))
        path, layout = owners.get(id(array)) or (next((x for x in tails if shapes.get(x) == array.shape), None), None)
        sharding = follow(by_path.get(path, replicated), array, layout)
        if path:
            evenness.add(path, placed_share(array, by_path.get(path), sharding), "mesh")
        is_offloaded = aval.memory_space == jax.memory.Space.Host
        result.append(sharding.with_memory_kind("pinned_host") if is_offloaded else sharding)
    evenness.warn()
    return trees.with_leaves(state, result)


def _owners(state: PyTree, shapes: dict[str, Any]) -> dict[int, tuple[str | None, Layout | None]]:
    """By identity, for the arrays of our states: the parameter whose shape their moment has, and its blocks."""
    owners: dict[int, tuple[str | None, Layout | None]] = {}
    for part in our_parts(state):
        for group in read_groups(part) if is_quantized(part) else ():
            path = group[0].path if shapes.get(group[0].path) == group[0].storage.shape else None
            owners |= {id(x): (path, blocks_of(group)) for moment in group for x in moment.arrays}
        for residuals in part.residuals.values():
            owners |= {
                id(x): (path, None)
                for path, box in residuals.items()
                for x in jax.tree.leaves(box)
                if shapes.get(path) == x.shape
            }
    return owners
