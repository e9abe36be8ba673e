"""The state's shardings, from the parameters'."""

from typing import Any

import jax
import optax
from jax.sharding import NamedSharding

from .. import trees
from ..trees import PyTree
from ._placement import fit
from ._state import is_quantized, read_groups


def state_shardings(tx: optax.GradientTransformation, params: PyTree, shardings: PyTree = None) -> PyTree:
    """A sharding for each array of `tx`'s state, for `jit(tx.init, out_shardings=...)` and for restoring.

    Whatever follows a parameter is split as it is, as far as its own shape divides. The rest is replicated.
    Offloaded arrays get shardings in pinned host memory.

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
    graph = jax.make_jaxpr(tx.init, return_shape=True)
    jaxpr, state = graph(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params))

    owners = _owners(state, shapes)
    result = []
    for (keys, _), array, aval in zip(trees.entries(state), jax.tree.leaves(state), jaxpr.out_avals):
        tails = (trees.name(keys[cut:]) for cut in range(len(keys) + 1))
        path = owners.get(id(array), next((tail for tail in tails if shapes.get(tail) == array.shape), None))
        sharding = fit(by_path.get(path, replicated), array.shape)
        is_offloaded = aval.memory_space == jax.memory.Space.Host
        result.append(sharding.with_memory_kind("pinned_host") if is_offloaded else sharding)
    return trees.with_leaves(state, result)


def _owners(state: PyTree, shapes: dict[str, Any]) -> dict[int, str | None]:
    """For codes and scales, by identity: the path of the parameter whose shape their moment has, if it has one's."""
    nodes = jax.tree.leaves(state, is_leaf=is_quantized)
    moments = [moment for node in filter(is_quantized, nodes) for group in read_groups(node) for moment in group]
    return {id(x): m.path if shapes.get(m.path) == m.storage.shape else None for m in moments for x in m.arrays}
