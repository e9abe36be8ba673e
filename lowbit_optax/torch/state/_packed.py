"""One parameter's quantized moments as tensors, decoded and encoded by the core."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import numpy as np
import torch

from ...blocks import Layout
from ...formats import EXACT
from ...formats.whole import WHOLE
from ...transforms import Config, Moment, Storage, decode, encode
from .._tensors import Spec, to_jax, to_torch
from ..launch import on_host
from ._keys import is_described, is_scales, moment_keys
from ._values import Rows, rows_per_block

PATH = "weight"  # what the core knows each parameter as


@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """All the moments of one parameter. One may be stored relative to another, so they are kept together.

    Attributes:
        shape: The parameter's, or that of the part of it which these tensors hold.
        storages: How each moment is stored, by torch's name.
        tensors: The codes and scales, by their keys in a state dict.
    """

    shape: tuple[int, ...]
    storages: dict[str, Storage]
    tensors: dict[str, torch.Tensor]

    @classmethod
    def of(cls, tensors: Mapping[str, torch.Tensor]) -> "Packed":
        """Raises ValueError unless these are whole moments, at least one of them quantized."""
        storages = {}
        for key in tensors:
            name, _, description = key.partition(" ")
            if is_described(key) and not is_scales(key):
                storages[name] = Storage.parse(description, name)
        if not storages:
            raise ValueError(f"{next(filter(is_described, tensors))!r} belongs to no moment.")
        shape = next(iter(storages.values())).shape
        storages |= {key: Storage(EXACT.name, "32", shape) for key in tensors if not is_described(key)}
        packed = cls(shape, dict(sorted(storages.items())), dict(tensors))
        packed._check()
        return packed

    @property
    def block(self) -> int:
        return max(storage.block for storage in self.storages.values()) or Config.block_size

    @property
    def is_divisible(self) -> bool:
        """Whether some rows can be read and written without the others."""
        return not any(storage.format in WHOLE for storage in self.storages.values())

    def specs(self, name: str, shape: tuple[int, ...]) -> dict[str, Spec]:
        """The tensors that would hold one moment of an array of this shape."""
        storage = self.storages[name]
        keys = [name] if storage.format == EXACT.name else moment_keys(name, storage)
        return dict(zip(keys, map(Spec.of, storage.types(Layout.of(shape, self.block)))))

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Packed":
        return dataclasses.replace(self, tensors={key: function(x) for key, x in self.tensors.items()})

    def read(self, name: str, rows: Rows) -> torch.Tensor:
        """Some rows of one moment, on the CPU."""
        if rows is ... or not self.is_divisible:
            return self._decoded(name)[rows]
        unit = rows_per_block(self.shape, self.block)
        first, end = rows.start // unit * unit, min(math.ceil(rows.stop / unit) * unit, self.shape[0])
        return self.part(slice(first, end))._decoded(name)[rows.start - first : rows.stop - first]

    @on_host()
    def write(self, values: Mapping[str, torch.Tensor], dither_step: int) -> None:
        """Encodes a float32 array for each moment into these tensors."""
        moments = self._moments()
        arrays = {moment.place: to_jax(values[moment.name].float().cpu()) for moment in moments}
        for moment in encode(moments, arrays, np.uint32(dither_step)):
            for key, array in zip(self.specs(moment.name, self.shape), moment.arrays):
                self.tensors[key].copy_(to_torch(array))

    def part(self, rows: Rows) -> "Packed":
        """Views of what holds these rows, which must begin where a block does."""
        if rows is ...:
            return self
        shape = (rows.stop - rows.start, *self.shape[1:])
        tensors = {}
        for name in self.storages:
            before = self.specs(name, (rows.start, *self.shape[1:]))
            for key, spec in self.specs(name, shape).items():
                flat = self.tensors[key].reshape(-1)
                tensors[key] = flat.narrow(0, math.prod(before[key].shape), math.prod(spec.shape)).view(spec.shape)
        return Packed(shape, self.storages, tensors)

    @on_host()
    def _decoded(self, name: str) -> torch.Tensor:
        moments = {moment.name: moment for moment in self._moments()}
        return to_torch(decode(list(moments.values()))[moments[name].place])

    def _moments(self) -> list[Moment]:
        moments = []
        for name, storage in self.storages.items():
            arrays = [
                to_jax(self.tensors[key].cpu(), spec.in_jax) for key, spec in self.specs(name, self.shape).items()
            ]
            moments.append(Moment(name, PATH, storage._replace(shape=self.shape), arrays))
        return moments

    def _check(self) -> None:
        specs: dict[str, Spec] = {}
        for name, storage in self.storages.items():
            if storage.over and storage.over not in self.storages:
                raise ValueError(f"{storage.over!r} is missing.")
            specs |= self.specs(name, storage.shape)
        for key, spec in specs.items():
            if key not in self.tensors:
                raise ValueError(f"{key!r} is missing.")
            spec.check(self.tensors[key], f"{key!r}, which was made for shape {self.shape},")
        if strays := self.tensors.keys() - specs.keys():
            raise ValueError(f"{min(strays)!r} belongs to no moment.")
