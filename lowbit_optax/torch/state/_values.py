"""One parameter's state as plain numbers, read a few rows at a time so that no whole float32 copy is needed."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import TypeAlias

import torch

from ... import transforms
from ...blocks import Layout
from .._tensors import jax_dtype, real, to_jax, to_torch, whole
from ..launch import on_host

Rows: TypeAlias = slice | EllipsisType  # a range of the first axis, or the whole array
Reader: TypeAlias = Callable[[Rows], torch.Tensor]  # What it returns may be shared, and must not be written.

# Smaller or more pieces would cost more in calls than they save in memory.
_LEAST_PIECE, _MOST_PIECES = 2**17, 64


@dataclasses.dataclass(frozen=True)
class Values:
    """What a state stands for, whatever its format and whoever made it.

    Attributes:
        counts: The numbers of steps.
        moments: By torch's names.
        residual: What rounding took from the weights, if that was kept.
    """

    counts: dict[str, int]
    moments: dict[str, Reader]
    residual: Reader | None = None

    def part(self, rows: Rows) -> "Values":
        """The values of a parameter that is just these rows."""

        def limited(read: Reader) -> Reader:
            return lambda within: read(rows)[within]

        if rows is ...:
            return self
        moments = {name: limited(read) for name, read in self.moments.items()}
        return Values(self.counts, moments, limited(self.residual) if self.residual else None)


def rows_per_block(shape: Sequence[int], block: int) -> int:
    """The fewest rows that end where a block ends."""
    if Layout.of(tuple(shape), block).leading:
        return 1
    return block // math.gcd(block, math.prod(shape[1:]))


def pieces(shape: Sequence[int], block: int = 1) -> list[Rows]:
    """Ranges that cover an array, and cut no block."""
    size = math.prod(shape)
    if size <= _LEAST_PIECE:
        return [...]
    unit = rows_per_block(shape, block)
    length = unit * math.ceil(shape[0] * max(_LEAST_PIECE / size, 1 / _MOST_PIECES) / unit)
    return [slice(first, min(first + length, shape[0])) for first in range(0, shape[0], length)]


def read_all(read: Reader, shape: Sequence[int], device: torch.device) -> torch.Tensor:
    """A new float32 tensor of all that `read` gives."""
    result = torch.empty(shape, dtype=torch.float32, device=device)
    for rows in pieces(shape) if result.numel() else ():
        result[rows] = read(rows)
    return result


def floats(name: str, tensor: object, shape: tuple[int, ...]) -> Reader:
    """Reads an unquantized array, once it is seen to have this shape. A DTensor is gathered at each read."""
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name!r} is a {type(tensor).__name__}, not a tensor.")
    array = real(tensor.detach())
    if not array.is_floating_point() or array.shape != shape:
        raise ValueError(f"{name!r} is {array.dtype} {tuple(array.shape)}, but must be torch.float32 {shape}.")
    return lambda rows: whole(array)[rows].to(torch.promote_types(array.dtype, torch.float32))


def count(name: str, value: object) -> int:
    """A number of steps, from a tensor or a number of any type."""
    number = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if not (isinstance(number, numbers.Real) and 0 <= float(number) < 2**31 and float(number).is_integer()):
        raise ValueError(f"{name!r} is {number!r}: not a tensor or a number that counts steps.")
    return int(float(number))


def residual_unit(weight: torch.Tensor) -> torch.Tensor:
    """What one level of a one-byte residual is worth beside each weight, on the CPU."""
    with on_host():
        return to_torch(transforms.residual_unit(to_jax(weight.float().cpu()), jax_dtype(weight.dtype)))
