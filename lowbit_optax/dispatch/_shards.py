"""Runs a kernel on each device's shard, with the result that one device would give."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding

from ..blocks import Kind, Layout, Leaf, Port, Program
from ..trees import PyTree
from . import _platforms

# For each axis of an array, the mesh axes that split it.
Split = list[tuple[str, ...]]


def may_be_split(operands: PyTree) -> bool:
    """Whether XLA might partition these arrays. `in_shardings` can make it do so with no sign of it in their types."""
    mesh = _mesh(operands)
    return jax.device_count() > 1 if mesh.empty else mesh.size > 1 and not mesh.are_all_axes_manual


def without_explicit_axes(function: Callable[[Any], Any], wanted: Any) -> Callable[[Any], Any]:
    """`function` with the mesh's Explicit axes made Auto, so that one rule serves every mesh."""

    def wrapped(operands: PyTree) -> Any:
        mesh = _mesh(operands)
        if not mesh.explicit_axes:
            return function(operands)
        specs = [[NamedSharding(mesh, aval.sharding.spec) for aval in leaf] for leaf in wanted]
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(operands)

    return wrapped


def _mesh(operands: PyTree) -> jax.sharding.AbstractMesh:
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands))]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def run(program: Program, leaves: Sequence[Leaf], implementation: str | None) -> list[list[jax.Array]]:
    """As `_platforms.run_on_one_device`. A bare kernel call would make XLA gather every operand onto every device."""
    layouts = [leaf.layout for leaf in leaves]

    def whole(*operands: jax.Array) -> list[jax.Array]:
        leaves = list(map(Leaf, layouts, _platforms.regroup(operands, len(layouts))))
        return [x for leaf in _platforms.run_on_one_device(program, leaves, implementation) for x in leaf]

    operands = [x.reshape(port.shape(leaf.layout)) for leaf in leaves for port, x in zip(program.inputs, leaf.operands)]
    if jax.sharding.get_abstract_mesh().manual_axes:  # custom_partitioning cannot nest in a partial shard_map.
        return _platforms.run_on_one_device(program, leaves, "xla" if implementation is None else implementation)
    call = custom_partitioning(whole)
    call.def_partition(
        functools.partial(_partition, program, layouts, implementation, whole), sharding_rule=_rule(program, layouts)
    )
    return _platforms.regroup(call(*operands), len(leaves))


def _rule(program: Program, layouts: Sequence[Layout]) -> str:
    """Axes of one leaf that have the same place and size are split alike."""

    def side(ports: Sequence[Port]) -> str:
        return ", ".join(
            " ".join(f"leaf{leaf}_axis{axis}_{size}" for axis, size in enumerate(port.shape(layout)))
            for leaf, layout in enumerate(layouts)
            for port in ports
        )

    return f"{side(program.inputs)} -> {side(program.outputs)}"


def _partition(
    program: Program,
    layouts: Sequence[Layout],
    implementation: str | None,
    whole: Callable[..., Any],
    mesh: jax.sharding.Mesh,
    operands: Sequence[Any],
    results: Sequence[Any],
) -> tuple[Any, ...]:
    if mesh.empty:  # Shardings with no mesh have no axes to follow.
        everywhere = NamedSharding(
            jax.sharding.Mesh(sorted(operands[0].sharding.device_set, key=lambda d: d.id), "all"), jax.P()
        )
        return everywhere.mesh, whole, [everywhere] * len(results), (everywhere,) * len(operands)
    splits = [
        _follow(program, layout, mesh, inputs + outputs)
        for layout, inputs, outputs in zip(
            layouts, *(_platforms.regroup(xs, len(layouts)) for xs in (operands, results))
        )
    ]

    def shardings(ports: Sequence[Port]) -> list[NamedSharding]:
        return [
            NamedSharding(mesh, jax.P(*split[: 0 if port.kind == Kind.SCALAR else None]))
            for split in splits
            for port in ports
        ]

    @_under_auto_axes
    def on_shard(*operands: jax.Array) -> list[jax.Array]:
        leaves = []
        for layout, split, arrays in zip(layouts, splits, _platforms.regroup(operands, len(layouts))):
            shape = tuple(-(-size // _ways(mesh, axes)) for size, axes in zip(layout.shape, split))
            local = Layout(shape, layout.axes if program.blockwise else 1, layout.block)
            leaves.append(Leaf(local, [*arrays, _starts(layout, local, split)] if program.positional else arrays))
        outputs = _platforms.run_on_one_device(
            program.given_starts() if program.positional else program, leaves, implementation
        )
        return [x for leaf in outputs for x in leaf]

    return mesh, on_shard, shardings(program.outputs), tuple(shardings(program.inputs))


def _under_auto_axes(function: Callable[..., Any]) -> Callable[..., Any]:
    """A shard's work is traced while compiling, under the caller's mesh. Explicit axes would put constraints in it."""

    def wrapped(*args: Any) -> Any:
        mesh = jax.sharding.get_abstract_mesh()
        types = dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto)
        with jax.sharding.use_abstract_mesh(mesh.update_axis_types(types)):
            return function(*args)

    return wrapped


def _follow(program: Program, layout: Layout, mesh: jax.sharding.Mesh, arrays: Sequence[Any]) -> Split:
    """The split to run a leaf under: that of its most divided array, changed only where it would cut a block."""
    ports = program.inputs + program.outputs
    splits = [
        split_of(array.sharding.spec, array.ndim) for port, array in zip(ports, arrays) if port.kind == Kind.ELEMENT
    ]
    split = max(splits, key=lambda split: _ways(mesh, sum(split, ())))
    if not program.blockwise:
        return split
    first = len(layout.leading)
    ways = _ways(mesh, split[first])
    shard = layout._replace(shape=(*layout.leading, layout.shape[first] // ways, *layout.shape[first + 1 :]))
    fits = not shard.tail and all(
        port.shape(layout)[first] == port.shape(shard)[first] * ways for port in ports if port.kind != Kind.SCALAR
    )
    kept = split[: first + fits]
    moved = sum(split[first + fits :], ())
    if moved and first:
        # Rows are independent, so these devices share out rows instead. XLA exchanges the pieces, and pads if it must.
        roomiest = max(range(first), key=lambda axis: layout.shape[axis] / _ways(mesh, split[axis]))
        kept[roomiest] += moved
    return kept + [()] * (len(split) - len(kept))


def _starts(layout: Layout, local: Layout, split: Split) -> jax.Array:
    """The position in the whole array of each of this shard's blocks."""
    shape, first = local.scales_shape, len(local.leading)
    starts = jnp.zeros(shape, np.uint32)
    for axis in range(first + 1):
        stride = math.prod(layout.shape[axis + 1 :])
        starts += lax.broadcasted_iota(np.uint32, shape, axis) * np.uint32(
            local.block if axis == first else stride % 2**32
        )
        if split[axis]:
            starts += lax.axis_index(split[axis]).astype(np.uint32) * np.uint32(local.shape[axis] * stride % 2**32)
    return starts


def split_of(spec: jax.P, rank: int = 0) -> Split:
    """A spec as a tuple of mesh axes for each of its entries, and for at least `rank` axes."""
    entries = [*spec, *[None] * (rank - len(spec))]
    return [() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in entries]


def _ways(mesh: jax.sharding.Mesh, axes: Sequence[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)
