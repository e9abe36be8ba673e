"""Gives codes and scales the axis names by which Flax and Haliax will spread them evenly."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
from jax import lax
from jax.sharding import AbstractMesh, Mesh

from .. import trees
from ..blocks import Layout
from ..dispatch import splits
from ..dispatch.splits import Split, mesh_axes
from ..trees import PyTree, Shaped
from ._evenness import Cause, Share
from ._placement import state_split
from ._state import Moment

# A process with one device may be compiling for a larger machine, which scales allow for since they are cheap to move.
_DEVICES_FOR_CODES, _DEVICES_FOR_SCALES = 8, 512


class Named(NamedTuple):
    """An array of state in its parameter's kind of wrapper.

    Attributes:
        box: The wrapped array, or the bare one if the parameter is bare.
        share: How much of the array one device will hold, or None if no names or no devices say.
        cause: What limits that share.
    """

    box: PyTree
    share: Share | None = None
    cause: Cause = "mesh"


def name_axes(like: PyTree, param: Shaped, array: jax.Array, layout: Layout | None, *, is_codes: bool) -> Named:
    """`array` wrapped as `like` is, which is a moment of `param`, with its names on the axes that they divide."""
    if (labels := trees.labels_of(like)) is None:
        return Named(trees.rebox(like, array))
    mesh = None if (typed := jax.typeof(param).sharding.mesh).empty else typed
    axes = _Axes(labels, param.shape, labels.mesh or _mesh_in_context() or mesh, is_codes)
    # Codes that stay with their parameter may have to travel at each step, but moved on a guess they surely would.
    layout = None if is_codes and not axes.is_known else layout
    split = state_split(axes.split, axes.ways, array, layout)
    names = tuple(axes.name(axis, split, size) for axis, size in enumerate(array.shape))
    box = trees.rebox(like, array) if names == axes.names else trees.relabel(like, array, names)
    if axes.mesh is None and jax.device_count() == 1:
        return Named(box)
    lost = [name for name in mesh_axes(axes.split) if name not in mesh_axes(split)]
    share = Share(array.nbytes / axes.most(mesh_axes(axes.split)), axes.most(lost))
    return Named(box, share, "names" if axes.is_known else "guess")


def _mesh_in_context() -> Mesh | AbstractMesh | None:
    if not (mesh := jax.sharding.get_abstract_mesh()).empty:
        return mesh
    try:  # Only a sharding constraint still reveals the mesh of `with mesh:`.
        return jax.make_jaxpr(lambda x: lax.with_sharding_constraint(x, jax.P()))(0.0).eqns[-1].params["sharding"].mesh
    except RuntimeError:
        return None


class _Axes:
    """A parameter's named axes. A name moves with all its mesh axes, so in a `Split` its position stands for them.

    Attributes:
        is_known: Whether the mesh and the rules are both in sight. If not, a name may split its axis among any number
            of the devices, and goes only where every such split would fit.
        split: The parameter's split, without the names that split nothing.
    """

    def __init__(
        self, labels: trees.Labels, shape: tuple[int, ...], mesh: Mesh | AbstractMesh | None, is_codes: bool
    ) -> None:
        self.shape, self.mesh, self.is_codes = shape, mesh, is_codes
        self.names = (*labels.names, *[None] * len(shape))[: len(shape)]
        self.axes = splits.split_of(jax.P(*self.names) if labels.spec is None else labels.spec, len(shape))
        self.sizes = {} if mesh is None else dict(mesh.shape)
        self.is_known = mesh is not None and set(mesh_axes(self.axes)) <= self.sizes.keys()
        self.can_join = labels.takes_mesh_axes and (self.is_known or labels.spec is not None)
        self.devices = jax.device_count() if mesh is None else mesh.size
        if mesh is None and self.devices == 1:
            self.devices = _DEVICES_FOR_CODES if is_codes else _DEVICES_FOR_SCALES
        self.split = tuple((str(i),) if axes and self.most([str(i)]) > 1 else () for i, axes in enumerate(self.axes))

    def most(self, positions: Sequence[str]) -> int:
        """The number of shards that these names make, or the most that they could."""
        if self.is_known:
            return math.prod(self.sizes[name] for i in positions for name in self.axes[int(i)])
        return math.gcd(math.prod(self.shape[int(i)] for i in positions), self.devices)

    def ways(self, positions: Sequence[str]) -> int:
        """As `most`, but too many for any axis if the library has no way to put these names on one."""
        return self.most(positions) if len(positions) < 2 or self.can_join else math.prod(self.shape) + 1

    def name(self, axis: int, split: Split, size: int) -> trees.Name:
        if len(split[axis]) > 1:
            return tuple(name for position in split[axis] for name in self.axes[int(position)])
        if split[axis]:
            return self.names[int(split[axis][0])]
        # A name that splits nothing here may do so under other rules, or once a name that outranks it has gone.
        is_safe = self.is_codes or size % math.gcd(self.shape[axis], self.devices) == 0
        return self.names[axis] if split == self.split and is_safe else None


def boxed_like(inner: PyTree, values: Mapping[str, jax.Array], groups: list[list[Moment]], grads: PyTree) -> PyTree:
    """The wrapped optimizer's state with `values`, and its moments named as their gradients, for Optax to pair them."""
    boxes, gradients = trees.boxes(inner), trees.boxes(grads)
    for moment in (moment for group in groups for moment in group if not moment.storage.at):
        if type(gradients.get(moment.path)) is type(boxes[moment.place]):
            boxes[moment.place] = gradients[moment.path]
    return trees.with_boxes(inner, (trees.rebox(box, values[place]) for place, box in boxes.items()))
