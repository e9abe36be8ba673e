"""Flax's and Haliax's wrappers, which give an array the names of its axes."""

import jax

from ._types import PyTree, Shaped


def is_box(node: object) -> bool:
    """Whether `node` is one of Flax's wrappers, which give an array metadata and are no part of its path."""
    return is_a(node, "flax", "AxisMetadata", "Variable")


def is_named_array(node: object) -> bool:
    """Whether `node` is Haliax's wrapper. It adds "0" to the path, as any other node with one child does."""
    return is_a(node, "haliax", "NamedArray")


def is_a(node: object, library: str, *classes: str) -> bool:
    """`isinstance` without importing the library."""
    return any(kind.__name__ in classes and kind.__module__.startswith(f"{library}.") for kind in type(node).__mro__)


def unbox(tree: PyTree) -> PyTree:
    def contents(node: PyTree) -> PyTree:
        return jax.tree.leaves(node, is_leaf=lambda child: child is not node)[0] if is_box(node) else node

    return jax.tree.map(contents, tree, is_leaf=is_box)


def rebox(like: PyTree, array: Shaped) -> PyTree:
    """`array` in a wrapper like the one that `like` is, if it is one."""
    return jax.tree.map(lambda _: array, like) if is_box(like) or is_named_array(like) else array
