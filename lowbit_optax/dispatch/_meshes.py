"""What can be known of the mesh while tracing."""

from collections.abc import Callable, Sequence

import jax
from jax.sharding import AbstractMesh, NamedSharding

from ..trees import PyTree


def mesh_of(arrays: PyTree) -> AbstractMesh:
    """The mesh in context, or else one in the arrays' types. It is empty if there is none."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def may_be_split(arrays: PyTree) -> bool:
    """Whether XLA might partition these arrays. `in_shardings` can make it do so with no sign of it in their types."""
    mesh = mesh_of(arrays)
    return jax.device_count() > 1 if mesh.empty else mesh.size > 1 and not mesh.are_all_axes_manual


def without_explicit_axes(
    function: Callable[[PyTree], list[jax.Array]], arrays: PyTree, wanted: Sequence[jax.P]
) -> list[jax.Array]:
    """`function(arrays)` with the mesh's Explicit axes made Auto, and the results split along them as `wanted`."""
    mesh = mesh_of(arrays)
    if not mesh.explicit_axes:
        return function(arrays)
    shardings = [NamedSharding(mesh, spec) for spec in wanted]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(arrays)
