"""Reads and changes the names that Flax and Haliax give to an array's axes, and by which they shard it."""

from collections.abc import Sequence
from typing import NamedTuple, Self, TypeAlias

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from ._boxes import is_a, is_named_array, rebox
from ._types import PyTree, Shaped

Name: TypeAlias = str | tuple[str, ...] | None


class Labels(NamedTuple):
    """What a wrapper says of its array's axes.

    Attributes:
        names: A logical name, one or more mesh axes, or None, for each axis.
        spec: The mesh axes that the library's rules give them, or None if no rules are in sight.
        mesh: The mesh that the wrapper holds, if it holds one.
        takes_mesh_axes: Whether a tuple of mesh axes can stand among the names.
    """

    names: tuple[Name, ...]
    spec: jax.P | None
    mesh: Mesh | AbstractMesh | None = None
    takes_mesh_axes: bool = True


def labels_of(box: PyTree) -> Labels | None:
    """None for a bare array, and for a wrapper with no names. A wrapper's library has been imported by its user."""
    if is_named_array(box):
        from haliax import partitioning

        has_rules = partitioning.current_thread_local_mapping() is not None
        return Labels(box.axis_names, partitioning.pspec_for_axis(box.axis_names) if has_rules else None, None, False)
    if is_a(box, "flax", "Partitioned"):
        from flax import linen

        rules = getattr(box, "rules", None) or linen.get_logical_axis_rules()
        is_logical = is_a(box, "flax", "LogicallyPartitioned") or any(name in box.names for name, _ in rules)
        spec = linen.logical_to_mesh_axes(box.names, rules) if rules and is_logical else None
        return Labels(tuple(box.names), spec, box.mesh)
    if is_a(box, "flax", "Variable") and (names := box.get_metadata().get(_key(box))):
        from flax.core import spmd

        if isinstance(names, NamedSharding):
            return Labels(tuple(names.spec), None, names.mesh)
        if isinstance(names, tuple | list | jax.P):
            spec = spmd.apply_rules(tuple(names), box.get_metadata().get("sharding_rules"))
            return Labels(tuple(names), None if spec == jax.P(*names) else spec, box.get_metadata().get("mesh"))
    return None


def relabel(like: PyTree, array: Shaped, names: Sequence[Name]) -> PyTree:
    """`array` in a wrapper like `like`, with these names."""
    if is_named_array(like):  # Every axis needs a name of its own.
        return type(like)(array, tuple(name or f"unsplit_{axis}" for axis, name in enumerate(names)))
    box = rebox(like, array)
    if is_a(box, "flax", "Partitioned"):
        return box.replace(names=_InPlaceOf(names, box.names))
    old = box.get_metadata()[_key(box)]
    box.set_metadata(
        _key(box), old.update(spec=jax.P(*names)) if isinstance(old, NamedSharding) else _InPlaceOf(names, old)
    )
    return box


def _key(variable: PyTree) -> str:
    return "optimizer_sharding" if "optimizer_sharding" in variable.get_metadata() else "out_sharding"


class _InPlaceOf(tuple[Name, ...]):
    """Names that compare as those that they replace.

    JAX counts a wrapper's names as part of the tree's structure, and that must not depend on which mesh `init` saw.
    """

    first: tuple[Name, ...]

    def __new__(cls, names: Sequence[Name], first: Sequence[Name]) -> Self:
        self = super().__new__(cls, names)
        self.first = getattr(first, "first", tuple(first))
        return self

    def __eq__(self, other: object) -> bool:
        return self.first == getattr(other, "first", other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.first)

    def __reduce__(self) -> tuple[type, tuple[tuple[Name, ...]]]:
        return tuple, (tuple(iter(self)),)  # A pickle names no private class.
