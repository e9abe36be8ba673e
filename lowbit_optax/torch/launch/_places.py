"""What stands for an array while a schedule is run on addresses."""

import dataclasses
import math

import numpy as np

from ...trees import Shaped


@dataclasses.dataclass(frozen=True)
class Place:
    """An array in memory that JAX does not own.

    Attributes:
        slot: The position of its address in a row of addresses.
        offset: Its distance from that address, in bytes.
        is_new: Whether a kernel has written it since the step began.
    """

    slot: int
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int = 0
    is_new: bool = False

    @classmethod
    def of(cls, slot: int, array: Shaped) -> "Place":
        return cls(slot, tuple(array.shape), array.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshape(self, shape: tuple[int, ...]) -> "Place":
        return dataclasses.replace(self, shape=shape)

    def overwritten(self) -> "Place":
        return dataclasses.replace(self, is_new=True)


def is_at(array: object, place: Place) -> bool:
    return isinstance(array, Place) and array.slot == place.slot
