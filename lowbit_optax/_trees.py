"""Paths in a tree that read the same under plain JAX, linen, NNX and Equinox."""

import collections
import dataclasses
import math
from typing import Any

import jax

ROOT = "(root)"  # The path of a tree that is a single array.


def is_box(node: Any) -> bool:
    """Whether `node` is one of Flax's wrappers, which give an array metadata and are no part of its path."""
    return any(
        kind.__name__ in ("AxisMetadata", "Variable") and kind.__module__.startswith("flax.")
        for kind in type(node).__mro__
    )


def unbox(tree: Any) -> Any:
    def contents(node: Any) -> Any:
        return jax.tree.leaves(node, is_leaf=lambda child: child is not node)[0] if is_box(node) else node

    return jax.tree.map(contents, tree, is_leaf=is_box)


def rebox(like: Any, array: Any) -> Any:
    """`array` in a box like the one that `like` is, if it is one.

    Flax shards a boxed array by its axis names. An axis loses its name if it is too short to split as the original can.
    """
    if not is_box(like):
        return array
    sizes = zip(jax.tree.leaves(like)[0].shape, array.shape)
    short = {axis for axis, (old, new) in enumerate(sizes) if new % math.gcd(old, 8)}
    box = jax.tree.map(lambda _: array, like)

    def fitted(names: Any) -> tuple[Any, ...]:
        return tuple(None if axis in short else name for axis, name in enumerate(names))

    if not short:
        return box
    if dataclasses.is_dataclass(box) and hasattr(box, "names"):
        return box.replace(names=fitted(box.names))  # type: ignore[union-attr]
    for key in ("out_sharding", "optimizer_sharding"):
        if isinstance(names := getattr(box, key, None), tuple | list | jax.P):
            box.set_metadata(key, fitted(names))
    return box


def name(keys: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/") if keys else ROOT


def join(prefix: str, path: str) -> str:
    return path if prefix == ROOT else prefix if path == ROOT else f"{prefix}/{path}"


def entries(tree: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """Each leaf, still in its box, with its keys. They come in the order of `jax.tree.leaves`."""
    flat = jax.tree.leaves_with_path(tree, is_leaf=is_box)
    return [(keys, node) for keys, node in flat if not is_box(node) or jax.tree.leaves(node)]


def by_name(tree: Any) -> dict[str, Any]:
    """The leaves by path, in the order of `jax.tree.leaves`."""
    names = [name(keys) for keys, _ in entries(tree)]
    if len(set(names)) < len(names):
        raise ValueError(f"Two leaves have the path {collections.Counter(names).most_common(1)[0][0]!r}. Rename one.")
    return dict(zip(names, jax.tree.leaves(tree), strict=True))


def with_leaves(tree: Any, leaves: Any) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)
