"""lpmm's moments. Which of its scalings one has shows in the keys of its `overhead`."""

import functools

import torch

from ..state import Reader, Rows, State, floats
from ._blocks import Flat, Shape, by_rows, elements, looked_up, scaled, unpacked

SUFFIX = "_qstate"
_FUSED_GROUP = 128


def moments(state: State, shape: Shape) -> dict[str, Reader]:
    found = {}
    for name in (key.removesuffix(SUFFIX) for key in state if key.endswith(SUFFIX)):
        if f"{name}_row" in state:
            found[name] = _factored(state[f"{name}_row"].float(), state[f"{name}_col"].float())
        elif not state[name].is_floating_point():
            found[name] = _quantized(name, state[name], state[name + SUFFIX], shape)
        elif state[name].ndim or not shape:  # SGD without momentum keeps a scalar in its place.
            found[name] = floats(name, state[name], shape)
    return found


def _factored(row_means: torch.Tensor, column_means: torch.Tensor) -> Reader:
    shares = row_means / row_means.mean(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    left, right = torch.broadcast_tensors(shares.unsqueeze(-1), column_means.unsqueeze(-2))
    return lambda rows: left[rows] * right[rows]


def _quantized(name: str, codes: torch.Tensor, qstate: State, shape: Shape) -> Reader:
    overhead = qstate["overhead"]
    levels = looked_up(name, _codes(name, codes, len(qstate["qmap"])), qstate["qmap"], len(qstate["qmap"]))
    if "scaled_shape" not in overhead:
        return scaled(name, shape, levels, overhead["max1"], _FUSED_GROUP)
    if tuple(overhead["scaled_shape"]) != shape:
        return scaled(name, shape, levels, overhead["max1"], overhead["scaled_shape"][-1])
    shares, scale = by_rows(shape, levels), _scale(overhead, shape)
    return lambda rows: shares(rows) * scale(rows)


def _codes(name: str, codes: torch.Tensor, levels: int) -> Flat:
    """Its CUDA kernels pack widths that divide 8, and give others a byte each. Its other roundings keep int32."""
    if codes.itemsize > 1:
        return elements(name, codes, tuple(codes.shape))
    bits = (levels - 1).bit_length()
    return unpacked(codes, bits if bits in (1, 2, 4) else 8)


def _scale(overhead: State, shape: Shape) -> Reader:
    """Each element's scale, for the scalings that keep the moment's shape."""

    def part(maxima: torch.Tensor, rows: Rows) -> torch.Tensor:
        return maxima.expand(shape)[rows].float()

    if "max_dims" in overhead:  # rank1
        return lambda rows: functools.reduce(torch.minimum, (part(x, rows) for x in overhead["max_dims"]))
    if "max0" in overhead:  # rank1-group: the lesser of a group along the row and one along the column
        group = overhead["gp0_shape"][-1]
        along_rows, along_columns = overhead["max0"].reshape(shape[0], -1), overhead["max1"].reshape(shape[1], -1)
        row_groups, column_groups = (torch.arange(size, device="cpu") // group for size in shape)
        return lambda rows: along_rows[rows][:, column_groups].minimum(along_columns.T[row_groups[rows]]).float()
    factors = [
        overhead[key] for key in ("max1", "max_dim0", "max_dim1") if key in overhead
    ]  # tensor, dim0 to dim10, id
    return lambda rows: functools.reduce(torch.mul, (part(x, rows) for x in factors), torch.ones((), device="cpu"))
