"""Paths in a tree that read the same under plain JAX, linen, NNX and Equinox."""

import collections
from collections.abc import Iterable
from typing import Any

import jax

from ._boxes import is_box, is_named_array
from ._types import KeyPath, PyTree

ROOT = "(root)"  # The path of a tree that is a single array.


def name(keys: KeyPath) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/") if keys else ROOT


def join(prefix: str, path: str) -> str:
    return path if prefix == ROOT else prefix if path == ROOT else f"{prefix}/{path}"


def entries(tree: PyTree) -> list[tuple[KeyPath, Any]]:
    """Each leaf, still in its box, with its keys. They come in the order of `jax.tree.leaves`."""
    flat = jax.tree.leaves_with_path(tree, is_leaf=is_box)
    return [(keys, node) for keys, node in flat if not is_box(node) or jax.tree.leaves(node)]


def by_name(tree: PyTree) -> dict[str, Any]:
    """The leaves by path, in the order of `jax.tree.leaves`."""
    names = [name(keys) for keys, _ in entries(tree)]
    if len(set(names)) < len(names):
        raise ValueError(f"Two leaves have the path {collections.Counter(names).most_common(1)[0][0]!r}. Rename one.")
    return dict(zip(names, jax.tree.leaves(tree), strict=True))


def with_leaves(tree: PyTree, leaves: Iterable[object]) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def boxes(tree: PyTree) -> dict[str, PyTree]:
    """As `by_name`, with each leaf still in Flax's or Haliax's wrapper."""
    nodes = jax.tree.leaves(tree, is_leaf=_is_wrapped_leaf)
    return dict(zip(by_name(tree), nodes, strict=True))


def with_boxes(tree: PyTree, nodes: Iterable[PyTree]) -> PyTree:
    """As `with_leaves`, with each wrapper replaced too."""
    return jax.tree.unflatten(jax.tree.structure(tree, is_leaf=_is_wrapped_leaf), nodes)


def _is_wrapped_leaf(node: PyTree) -> bool:
    return (is_box(node) or is_named_array(node)) and bool(jax.tree.leaves(node))
