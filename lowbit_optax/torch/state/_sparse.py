"""Steps only the rows that a sparse gradient touches, for rules that leave the others as they are."""

import math
from collections.abc import Sequence

import torch

from .. import launch
from ._recipe import Store
from ._values import rows_per_block

_LEAST = 256  # groups of rows in a step. Each larger number is a power of two, so that few shapes are compiled for.


def can_step_rows(store: Store, tensors: Sequence[torch.Tensor]) -> bool:
    """`tensors` are the parameter, its state and its sparse gradient."""
    *arrays, gradient = tensors
    is_plain = all(x.is_contiguous() and not x.is_complex() for x in arrays)
    return is_plain and gradient.sparse_dim() == 1 and store.recipe.steps_parts(store.setting)


def step_rows(store: Store, tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> None:
    """Gathers each touched row, with those that share its blocks, into a small parameter, and steps that."""
    *arrays, gradient = tensors
    gradient = gradient.coalesce()
    rows, unit = gradient.indices()[0], rows_per_block(store.shape, store.setting.block_size)
    groups, group_of_row = torch.unique(rows // unit, return_inverse=True)
    room = max(1 << (len(groups) - 1).bit_length(), _LEAST)
    whole_groups, left_over = divmod(store.shape[0], unit)
    if room >= whole_groups:
        launch.run([store.job([*arrays, gradient.to_dense()], numbers)])
        return
    # A short block is packed in its own way, so the rows that end in one stay at the end.
    group_of_row[rows >= whole_groups * unit] = room
    groups = groups[groups < whole_groups]
    small = store.of_shape((room * unit + left_over, *store.shape[1:]))
    dense = torch.zeros(small.shape, dtype=gradient.dtype, device=gradient.device)
    dense[group_of_row * unit + rows % unit] = gradient.values()

    parts, moves = [], []
    for array, shape in zip(arrays, [small.shape, *(spec.shape for spec in small.specs.values())]):
        parts.append(array.new_zeros(shape) if shape else array)  # Counts are stepped where they are.
        if shape:
            length = (array.numel() - math.prod(shape)) // (whole_groups - room)
            table, tail = _split(array, whole_groups, length)
            gathered, gathered_tail = _split(parts[-1], room, length)
            moves += [(table, groups.to(array.device), gathered[: len(groups)]), (tail, ..., gathered_tail)]
    for source, index, part in moves:
        part.copy_(source[index])
    launch.run([small.job([*parts, dense], numbers)])
    for source, index, part in moves:
        source[index] = part


def _split(array: torch.Tensor, groups: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of a row for each whole group, and of what is left."""
    flat = array.view(-1)
    return flat[: groups * length].view(groups, length), flat[groups * length :]
