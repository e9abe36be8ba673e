"""Where a parameter's state lives: on its device or offloaded, and split as it is."""

import copy
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.distributed import tensor as distributed
from torch.utils._pytree import tree_map_only

from .._tensors import Spec, real_shape, split_axes, split_like, whole

_LEAST_BLOCK = 8


def placed(tensor: torch.Tensor, owner: torch.Tensor, offload: bool) -> torch.Tensor:
    """A copy of `tensor` where the state of the parameter `owner` lives."""
    tensor = tensor.detach()
    if isinstance(tensor, distributed.DTensor) and _splits(owner) != _splits(tensor):
        tensor = whole(tensor)
    if not isinstance(tensor, distributed.DTensor):
        tensor = split_like(tensor, owner)
    if offload and not owner.is_cpu:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)
    return tensor.to(owner.device, copy=True, memory_format=torch.contiguous_format)


def _splits(tensor: torch.Tensor) -> tuple[object, ...] | None:
    return (tensor.device_mesh, tensor.placements) if isinstance(tensor, distributed.DTensor) else None


def filled(spec: Spec, fill: ArrayLike, owner: torch.Tensor, offload: bool) -> torch.Tensor:
    """A new tensor full of one value, where the state of the parameter `owner` lives."""
    value = np.asarray(fill).astype(spec.in_jax).item()
    if isinstance(owner, distributed.DTensor) and len(spec.shape) in (owner.ndim, len(real_shape(owner))):
        mesh, placements = owner.device_mesh, owner.placements
        tensor = distributed.full(spec.shape, value, dtype=spec.dtype, device_mesh=mesh, placements=placements)
        return tensor.to(owner.device)
    if offload and not owner.is_cpu:
        return torch.full(spec.shape, value, dtype=spec.dtype, device="cpu", pin_memory=True)
    return torch.full(spec.shape, value, dtype=spec.dtype, device=owner.device)


def block_within_shards(param: torch.Tensor, longest: int) -> int | None:
    """The longest block that never crosses from one shard of a DTensor to the next, if there is one.

    Codes and scales then split as the parameter does, and a checkpoint can be loaded by another number of processes.
    """
    if not (ways := split_axes(param)):
        return longest
    axis = max(ways)
    row = math.prod(param.shape[axis + 1 :])
    splits_rows = 0 < axis == param.ndim - 1
    for block in range(longest, 0, -_LEAST_BLOCK):
        if block <= row or (splits_rows and param.shape[axis] % (ways[axis] * block) == 0):
            return block
    return None


def copied(value: Any, owner: torch.Tensor) -> Any:
    """A copy of what someone else keeps in a parameter's state, with its arrays on that parameter's device."""
    value = copy.deepcopy(tree_map_only(torch.Tensor, torch.Tensor.detach, value))
    return tree_map_only(torch.Tensor, lambda x: x.to(owner.device) if x.ndim else x, value)
