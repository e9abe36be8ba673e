"""Flax's wrappers, which give an array the names of its axes."""

import dataclasses
import math
from collections.abc import Iterable

import jax

from ._types import PyTree, Shaped


def is_box(node: object) -> bool:
    """Whether `node` is one of Flax's wrappers, which give an array metadata and are no part of its path."""
    return any(
        kind.__name__ in ("AxisMetadata", "Variable") and kind.__module__.startswith("flax.")
        for kind in type(node).__mro__
    )


def unbox(tree: PyTree) -> PyTree:
    def contents(node: PyTree) -> PyTree:
        return jax.tree.leaves(node, is_leaf=lambda child: child is not node)[0] if is_box(node) else node

    return jax.tree.map(contents, tree, is_leaf=is_box)


def rebox(like: PyTree, array: Shaped) -> PyTree:
    """`array` in a box like the one that `like` is, if it is one.

    Flax shards a boxed array by its axis names. An axis loses its name if it is too short to split as the original can.
    """
    if not is_box(like):
        return array
    sizes = zip(jax.tree.leaves(like)[0].shape, array.shape)
    short = {axis for axis, (old, new) in enumerate(sizes) if new % math.gcd(old, 8)}
    box = jax.tree.map(lambda _: array, like)

    def fitted(names: Iterable[object]) -> tuple[object, ...]:
        return tuple(None if axis in short else name for axis, name in enumerate(names))

    if not short:
        return box
    if dataclasses.is_dataclass(box) and hasattr(box, "names"):
        return box.replace(names=fitted(box.names))  # type: ignore[union-attr]
    for key in ("out_sharding", "optimizer_sharding"):
        if isinstance(names := getattr(box, key, None), tuple | list | jax.P):
            box.set_metadata(key, fitted(names))
    return box
