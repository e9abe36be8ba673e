"""Loads and stores the moments of one parameter."""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .. import fusion
from ..blocks import Layout
from ..formats import Codec
from ..formats.catalog import for_any_decay
from ..formats.whole import WHOLE
from ..roles import Role
from ._options import Config
from ._state import Moment


def salt(path: str) -> int:
    """Tells one parameter's dither from another's, whatever else the tree holds."""
    return zlib.crc32(path.encode())


def layout_of(moments: Sequence[Moment]) -> Layout:
    return Layout.of(moments[0].storage.shape, max(moment.storage.block for moment in moments) or Config.block_size)


def on_device(array: jax.Array, offloaded: bool) -> jax.Array:
    is_on_host = offloaded or jax.typeof(array).memory_space == jax.memory.Space.Host
    return fusion.move(array, jax.memory.Space.Device) if is_on_host else array


def at_rest(array: jax.Array, offloaded: bool) -> jax.Array:
    return fusion.move(array, jax.memory.Space.Host) if offloaded else array


def encode(moments: list[Moment], values: dict[str, jax.Array], step: ArrayLike) -> list[Moment]:
    """One parameter's moments holding `values`, which are by path in the wrapped optimizer's state."""
    return _encode(moments, {moment.place: values[moment.place] for moment in moments}, step)


@fusion.fuse
def _encode(moments: list[Moment], values: dict[str, jax.Array], step: ArrayLike) -> list[Moment]:
    shape = values[moments[0].place].shape
    return Parameter(moments, Config(), shape if jax.sharding.get_abstract_mesh().manual_axes else None).store(
        values, step
    )


@fusion.fuse
def decode(moments: list[Moment]) -> dict[str, jax.Array]:
    """One parameter's moments in float32, by path in the wrapped optimizer's state."""
    return Parameter(moments, Config()).load()


@dataclasses.dataclass
class Parameter:
    """The stored moments of one parameter, brought to the device. Only for use under `fuse`.

    Attributes:
        moments: What is stored.
        shard: The shape of the part at hand inside `shard_map`, or None.
    """

    moments: Sequence[Moment]
    options: Config
    shard: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        layout = layout_of(self.moments)
        self.layout = layout._replace(shape=self.shard or layout.shape)
        for moment in self.moments:
            self._check(moment, is_shard=self.layout != layout)
        self.moments = [m.holding([on_device(x, self.options.offload) for x in m.arrays]) for m in self.moments]
        self.coded = [moment for moment in self.moments if moment.storage.codes]
        names = [moment.name for moment in self.coded]
        formats = tuple(format for moment in self.coded if (format := moment.storage.codes))
        self.codec = Codec(formats, tuple(names.index(m.storage.over) if m.storage.over else None for m in self.coded))
        scales = [moment.arrays[1] if format.scaled else None for moment, format in zip(self.coded, formats)]
        self.stored = fusion.Encoded([moment.arrays[0] for moment in self.coded], scales)

    def load(self) -> dict[str, jax.Array]:
        """The float32 moments, by their paths in the wrapped optimizer's state."""
        path, implementation = self.moments[0].path, self.options.implementation
        decoded = fusion.decode(self.codec, self.layout, self.stored, path, implementation) if self.coded else []
        values = {moment.place: value for moment, value in zip(self.coded, decoded)}
        for moment in self.moments:
            if whole := WHOLE.get(moment.storage.format):
                scale = whole.expand(moment.arrays[bool(whole.shares) :])
                values[moment.place] = values[moment.place] * scale if whole.shares else scale
        return values

    def expect_any_decay(self) -> None:
        self.codec = dataclasses.replace(self.codec, formats=tuple(map(for_any_decay, self.codec.formats)))

    def expect_partners(self, roles: Mapping[str, Role]) -> None:
        """Tells the codec of the partners that no key shows, as nothing is stored over them."""
        places = [moment.place for moment in self.coded]
        plain = {moment.place for moment in self.coded if moment.storage.format not in WHOLE}
        found = [next((places.index(x) for x in roles[place].partners if x in plain), None) for place in places]
        over = tuple(new if old is None else old for old, new in zip(self.codec.over, found))
        self.codec = dataclasses.replace(self.codec, over=over)

    def store(self, values: dict[str, jax.Array], step: ArrayLike) -> list[Moment]:
        """The moments that hold `values` from now on, still on the device."""
        to_encode, arrays = self._prepared(values)
        if self.coded:
            path, implementation = self.coded[0].path, self.options.implementation
            stored = fusion.encode(self.codec, self.layout, to_encode, self.stored, step, salt(path), implementation)
            for moment, codes, scales in zip(self.coded, *stored):
                arrays[moment.name][:0] = [codes] if scales is None else [codes, scales]
        return [moment.holding(arrays[moment.name]) for moment in self.moments]

    def put_away(self, moments: Sequence[Moment]) -> list[Moment]:
        """`moments` where they are kept between steps."""
        return [moment.holding(at_rest(x, self.options.offload) for x in moment.arrays) for moment in moments]

    def losses(self, values: dict[str, jax.Array], step: ArrayLike) -> list[tuple[Moment, jax.Array]]:
        """What `store` takes from each moment whose format feeds that back."""
        return [
            (m, fusion.lost(self.codec, self.layout, i, self._prepared(values)[0], self.stored, step, salt(m.path)))
            for i, m in enumerate(self.coded)
            if m.storage.feeds_back
        ]

    def _prepared(self, values: dict[str, jax.Array]) -> tuple[list[jax.Array], dict[str, list[jax.Array]]]:
        """What the codec is to encode, and by moment, the statistics along its axes if it has any."""
        statistics: dict[str, list[jax.Array]] = {}
        to_encode = []
        for moment in self.moments:
            value, statistics[moment.name] = jnp.asarray(values[moment.place], jnp.float32), []
            if value.shape != self.layout.shape:
                raise ValueError(f"{moment.field} of {moment.path!r} has shape {value.shape}, not {self.layout.shape}.")
            if whole := WHOLE.get(moment.storage.format):
                value = jnp.where(jnp.isfinite(value), value, 0)  # or it would spread along every axis
                statistics[moment.name] = whole.measure(value)
                value = value / jnp.maximum(whole.expand(statistics[moment.name]), jnp.finfo(jnp.float32).tiny)
            to_encode += [value] * bool(moment.storage.codes)
        return to_encode, statistics

    def _check(self, moment: Moment, is_shard: bool) -> None:
        storage, layout = moment.storage, self.layout
        if is_shard and storage.format in WHOLE:
            raise ValueError(f"The {storage.format} state of {moment.path!r} cannot be split inside shard_map.")
        found = [(array.shape, array.dtype.name) for array in moment.arrays]
        expected = [(type.shape, type.dtype.name) for type in storage.types(layout)]
        if is_shard and storage.block and layout.tail and layout.columns != layout_of(self.moments).columns:
            raise ValueError(
                f"Inside shard_map, the {layout.shape} shards of {moment.path!r} cut through its blocks of "
                f"{layout.block}. Choose a block_size that divides {layout.columns}, or split another axis."
            )
        if found != expected:
            advice = " Use lowbit.state_shardings for shard_map's specs." if is_shard else ""
            raise ValueError(
                f"{moment.field} of {moment.path!r} is stored as {storage.key!r}, which takes arrays {expected}, "
                f"but the state has {found}.{advice}"
            )
