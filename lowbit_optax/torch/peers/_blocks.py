"""Codes and scales as all the peers lay them out: in blocks that run over the flattened tensor."""

import math
from collections.abc import Callable

import torch

from ..state import Reader, Rows

Shape = tuple[int, ...]
Flat = Callable[[int, int], torch.Tensor]  # the elements from one position of the flattened tensor up to another


def by_rows(shape: Shape, flat: Flat) -> Reader:
    row = math.prod(shape[1:])

    def read(rows: Rows) -> torch.Tensor:
        if rows is ...:
            return flat(0, math.prod(shape)).reshape(shape)
        return flat(rows.start * row, rows.stop * row).reshape(-1, *shape[1:])

    return read


def elements(name: str, tensor: torch.Tensor, shape: Shape) -> Flat:
    """Codes that are stored one to an element."""
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, not {shape}.")
    flat = tensor.flatten()
    return lambda start, stop: flat[start:stop]


def unpacked(packed: torch.Tensor, bits: int, *, high_first: bool = False) -> Flat:
    """Codes that are stored several to a byte."""
    flat, per_byte = packed.flatten().view(torch.uint8), 8 // bits
    shifts = sorted(range(0, 8, bits), reverse=high_first)

    def codes(start: int, stop: int) -> torch.Tensor:
        part = flat[start // per_byte : math.ceil(stop / per_byte)]
        spread = torch.stack([(part >> shift) & (2**bits - 1) for shift in shifts], -1).flatten()
        return spread[start % per_byte :][: stop - start]

    return codes


def looked_up(name: str, codes: Flat, table: torch.Tensor, levels: int) -> Flat:
    """Every table is the checkpoint's own, so a peer's change of codebook cannot be misread."""
    if table.shape != (levels,):
        raise ValueError(f"The table of {name} has shape {tuple(table.shape)}, not ({levels},).")
    return lambda start, stop: table.float()[codes(start, stop).int()]


def scaled(name: str, shape: Shape, levels: Flat, scales: torch.Tensor, block: int) -> Reader:
    """The last block may be short."""
    size, scales = math.prod(shape), scales.flatten()
    if len(scales) != math.ceil(size / block):
        raise ValueError(f"{name} has {len(scales)} scales for {size} values in blocks of {block}.")

    def values(start: int, stop: int) -> torch.Tensor:
        spread = scales[start // block : math.ceil(stop / block)].float().repeat_interleave(block)
        return levels(start, stop).float() * spread[start % block :][: stop - start]

    return by_rows(shape, values)
