"""The stored state, which describes itself.

How each array is stored is spelled out in dictionary keys. Keys are static under `jit`, and every checkpoint library
compares them on restoring, so a state can be read with no optimizer at hand and is never taken for another format.
"""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from .. import trees
from ..blocks import Layout
from ..formats import FORMATS, Format
from ..formats.whole import WHOLE
from ..trees import PyTree

VERSION = 1
SHARED = "(all)"  # In place of a parameter's path, for a moment that spans several, as under `optax.flatten`.
_KEY = re.compile(
    rf"v{VERSION} format=(\w+) bits=(\w+) shape=([\dx]+)(?: block=(\d+))?(?: why=(\w+))?(?: over=(.+?))?"
    r"(?: of=(\d+) at=(.+))?",
    re.DOTALL,
)


class QuantizedState(NamedTuple):
    """The state of `quantize` and of every optimizer built on it. docs/state.md gives the exact format.

    Attributes:
        dither_step: Counts updates, as a uint32 that wraps.
        inner: The wrapped optimizer's state, with codes in place of each quantized array.
        scales: `scales[moment][storage][parameter path]` for every per-parameter array in `inner`; None if it has none.
        residuals: `residuals[mode][parameter path]` is what rounding took from a 16-bit weight.

    Example:
        >>> import jax.numpy as jnp, lowbit_optax as lowbit
        >>> lowbit.adam(1e-3).init({"w": jnp.ones((64, 128))}).inner[0].mu["w"].dtype
        dtype('uint8')
    """

    dither_step: jax.Array
    inner: PyTree
    scales: dict[str, dict[str, dict[str, PyTree]]]
    residuals: dict[str, dict[str, PyTree]]


QuantizedState.__module__ = "lowbit_optax"  # Pickles name the class, so they must name it where it will stay.


class Storage(NamedTuple):
    """How one moment of one parameter is stored.

    Attributes:
        format: The format's name.
        bits: What the options asked for.
        shape: The moment's whole shape.
        block: Elements in a block, or 0 if the format has no blocks.
        why: Why the format is not the one that `bits=` gave for the parameter, or "".
        over: The moment whose root this one is divided by, or "".
        of: With `at`, the number of elements in the parameter.
        at: Its path in the wrapped optimizer's state, unless it has the parameter's shape and ends in its path.
    """

    format: str
    bits: str
    shape: tuple[int, ...]
    block: int = 0
    why: str = ""
    over: str = ""
    of: int = 0
    at: str = ""

    @property
    def key(self) -> str:
        fields = self._asdict() | {"shape": "x".join(map(str, self.shape))}
        return " ".join([f"v{VERSION}", *(f"{name}={value}" for name, value in fields.items() if value)])

    @classmethod
    def parse(cls, key: str, path: str) -> "Storage":
        match = _KEY.fullmatch(key)
        if not match or match[1] not in FORMATS.keys() | WHOLE.keys():
            raise ValueError(
                f"The state of {path!r} is stored as {key!r}, which this version of lowbit_optax cannot read."
            )
        format, bits, shape, block, why, over, of, at = match.groups("")
        return cls(format, bits, tuple(map(int, shape.split("x"))), int(block or 0), why, over, int(of or 0), at)

    @property
    def weights(self) -> int:
        """The number of elements in the parameter."""
        return self.of or math.prod(self.shape)

    @property
    def codes(self) -> Format | None:
        """The format of the per-element codes, if there are any."""
        return WHOLE[self.format].shares if self.format in WHOLE else FORMATS[self.format]

    @property
    def feeds_back(self) -> bool:
        return self.codes is not None and self.codes.feeds_back

    def types(self, layout: Layout) -> list[jax.ShapeDtypeStruct]:
        """The arrays that hold it: the one in `inner`, then those in `scales`."""
        types = []
        if codes := self.codes:
            types.append(jax.ShapeDtypeStruct(layout.codes_shape(codes.per_byte), codes.dtype))
            types += [jax.ShapeDtypeStruct(layout.scales_shape, "int32")] * codes.scaled
        if self.format in WHOLE:
            types += [jax.ShapeDtypeStruct(shape, "float32") for shape in WHOLE[self.format].shapes(layout.shape)]
        return types


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["name", "path", "storage"])
@dataclasses.dataclass(frozen=True)
class Moment:
    """One moment of one parameter, as stored."""

    name: str
    path: str
    storage: Storage
    arrays: list[Any]

    def holding(self, arrays: Iterable[Any]) -> "Moment":
        return dataclasses.replace(self, arrays=list(arrays))

    @property
    def field(self) -> str:
        """Optax's name for it, such as "mu"."""
        return self.name.rpartition("/")[2]

    @property
    def place(self) -> str:
        """Its path in the wrapped optimizer's state."""
        return self.storage.at or trees.join(self.name, self.path)


def is_quantized(node: object) -> bool:
    return isinstance(node, QuantizedState)


def holds_quantized(state: PyTree) -> bool:
    return any(map(is_quantized, jax.tree.leaves(state, is_leaf=is_quantized)))


def read_moments(state: QuantizedState) -> dict[str, list[Moment]]:
    """The moments of each parameter, by its path."""
    inner = trees.by_name(state.inner)
    moments = collections.defaultdict(list)
    for name, groups in sorted(state.scales.items()):
        for key, group in groups.items():
            for path, scales in group.items():
                moment = Moment(name, path, Storage.parse(key, path), [])
                if moment.place not in inner:
                    raise ValueError(f"The state is damaged: it describes {moment.place!r} but has no such array.")
                moments[path].append(moment.holding([inner[moment.place], *jax.tree.leaves(scales)]))
    return dict(sorted(moments.items()))


def grouped(moments: Iterable[Moment]) -> list[list[Moment]]:
    """The moments that are decoded and encoded together: those of one parameter that have one shape."""
    groups = collections.defaultdict(list)
    for moment in moments:
        groups[moment.path, moment.storage.shape].append(moment)
    return list(groups.values())


def read_groups(state: QuantizedState) -> list[list[Moment]]:
    return grouped(moment for moments in read_moments(state).values() for moment in moments)


def batch_shape(state: PyTree) -> tuple[int, ...]:
    """The leading axes that `vmap` has given every array of one of our states."""
    return np.shape(jax.tree.leaves(state.dither_step)[0])


def write_moments(state: QuantizedState, inner: PyTree, moments: Iterable[Moment]) -> QuantizedState:
    """`state` with the arrays of `moments`, and the rest of the wrapped optimizer's state from `inner`."""
    leaves = trees.by_name(inner)
    scales = jax.tree.map(lambda array: array, state.scales)
    for moment in moments:
        leaves[moment.place], *arrays = moment.arrays
        group = scales[moment.name][moment.storage.key]
        group[moment.path] = trees.with_leaves(group[moment.path], arrays)
    return state._replace(inner=trees.with_leaves(state.inner, leaves.values()), scales=scales)
