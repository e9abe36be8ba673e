"""Finds each array's role before there has been any real update, and which parameter it belongs to."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.core import ShapedArray

from .. import trees
from ..roles import Reading, Role, find_roles, read
from ..trees import KeyPath, PyTree
from ._rounding import HALVES, is_half
from ._state import SHARED


class Owner(NamedTuple):
    """Whose moment an array of state is.

    Attributes:
        name: The array's path without the parameter's, such as "0/mu".
        path: The parameter's path, or SHARED.
        follows: Whether the array has the parameter's shape, and its path ends in the parameter's.
    """

    name: str
    path: str
    follows: bool = True


def widen(tree: PyTree) -> PyTree:
    """16-bit floats as float32. The wrapped optimizer sees only these, so its state and its math are float32."""
    return jax.tree.map(lambda x: x.astype(np.float32) if is_half(x) else x, tree)


def like_gradients(params: PyTree) -> PyTree:
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def may_be_moment(array: jax.Array) -> bool:
    return getattr(array, "dtype", None) == np.float32 and math.prod(array.shape) > 1


def abstract(aval: ShapedArray) -> jax.ShapeDtypeStruct:
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, manual_axis_type=aval.manual_axis_type)


def read_update(
    inner: optax.GradientTransformation, grads: PyTree, state: PyTree, params: PyTree, extra: dict[str, Any]
) -> Reading:
    def update(grads: PyTree, state: PyTree, params: PyTree, extra: Any) -> Any:
        return inner.update(widen(grads), state, widen(params), **extra)

    return read(update, grads, state, params, extra, state=1)


def survey(
    inner: optax.GradientTransformation, params: PyTree, state: PyTree, fills: Mapping[str, Any]
) -> dict[str, Role]:
    """The role of each array in `fills`, from an update with stand-ins for the extra arguments that it asks for."""
    params = jax.tree.map(lambda x: abstract(jax.typeof(x)) if hasattr(x, "dtype") else x, params)
    grads = like_gradients(params)
    for unknown in (jax.ShapeDtypeStruct((), np.float32), grads) if fills else ():
        extra: dict[str, Any] = {}
        while True:
            try:
                update = read_update(inner, grads, state, params, extra)
            except Exception as error:  # If the fault is the optimizer's own, its first real update will raise it.
                if not (missing := _wanted(error) - extra.keys()):
                    break
                extra |= {name: _stand_in(name, grads, unknown) for name in missing}
            else:
                return find_roles(update, fills)
    return dict.fromkeys(fills, Role("untraced"))


def _wanted(error: Exception) -> set[str]:
    """The extra arguments whose absence may have caused `error`. A chain hides its parts' signatures."""
    if isinstance(error, KeyError) and error.args and isinstance(error.args[0], str):
        return {error.args[0]}
    names = r"'(\w+)'" if re.search("missing .* argument", str(error)) else r"\w+_fn\b"
    return set(re.findall(names, str(error)) or ["value"])


def _stand_in(name: str, grads: PyTree, unknown: Any) -> Any:
    if name.endswith("_fn"):
        return lambda params, **_: optax.tree.norm(params, squared=True)
    return {"grad": grads, "value": jax.ShapeDtypeStruct((), np.float32)}.get(name, unknown)


def followers(state: PyTree, params: PyTree) -> Iterator[tuple[str, Owner]]:
    """Each float32 array of state that has a parameter's shape and ends in its path."""
    weights = {keys: leaf for (keys, _), leaf in zip(trees.entries(params), jax.tree.leaves(params))}
    for (keys, _), array in zip(trees.entries(state), jax.tree.leaves(state)):
        for cut in range(len(keys) + 1):
            weight = weights.get(keys[cut:])
            if getattr(weight, "shape", None) == array.shape:
                if may_be_moment(array) and _is_trained(weights[keys[cut:]]):
                    yield trees.name(keys), Owner(trees.name(keys[:cut]), trees.name(keys[cut:]))
                break


def owners(state: PyTree, params: PyTree, roles: Mapping[str, Role]) -> dict[str, Owner]:
    """The owner of each follower, and of each moment elsewhere in the state, which its gradients give away."""
    found, weights = dict(followers(state, params)), trees.by_name(params)
    keys_of = {trees.name(keys): keys for keys, _ in trees.entries(params)}
    taken = {(owner.name, owner.path) for owner in found.values()}
    for (keys, _), (place, array) in zip(trees.entries(state), trees.by_name(state).items()):
        if place in found or place not in roles or roles[place].exact:
            continue
        paths = roles[place].gradients
        if paths and _is_worth_storing(array, [weights[path] for path in paths]):
            path = paths[0] if len(paths) == 1 else SHARED
            name = place if path == SHARED else trees.name(_without(keys, keys_of[path]))
            found[place] = Owner(place if (name, path) in taken else name, path, follows=False)
            taken.add((found[place].name, path))
    return found


def _is_trained(weight: jax.Array) -> bool:
    return jax.typeof(weight).dtype in (np.float32, *HALVES)


def _is_worth_storing(array: jax.Array, weights: Sequence[jax.Array]) -> bool:
    """Whether `array` is no mere summary along some axes, as Adafactor's are, and its whole shape can be known."""
    if not all(map(_is_trained, weights)):
        return False
    if [weight.shape for weight in weights] == [array.shape]:
        return True
    if any(jax.typeof(x).manual_axis_type.varying for x in (array, *weights)):
        return False
    lengths = iter(weights[0].shape)
    is_summary = all(length in lengths for length in array.shape if length > 1)
    return array.size >= weights[0].size or not is_summary


def _without(keys: KeyPath, part: KeyPath) -> tuple[Any, ...]:
    """An array's keys less its parameter's, or less the position that stands for them in a list."""
    for start in reversed(range(len(keys) - len(part) + 1)) if part else ():
        if keys[start : start + len(part)] == part:
            return keys[:start] + keys[start + len(part) :]
    return keys[:-1] if len(keys) > 1 and isinstance(keys[-1], jax.tree_util.SequenceKey) else keys
