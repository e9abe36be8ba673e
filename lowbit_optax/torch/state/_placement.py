"""Where a parameter's state lives: on its device or offloaded, and split as it is."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.distributed import tensor as distributed

from .._tensors import Spec, split_like, whole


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
    if isinstance(owner, distributed.DTensor) and len(spec.shape) == owner.ndim:
        mesh, placements = owner.device_mesh, owner.placements
        tensor = distributed.full(spec.shape, value, dtype=spec.dtype, device_mesh=mesh, placements=placements)
        return tensor.to(owner.device)
    if offload and not owner.is_cpu:
        return torch.full(spec.shape, value, dtype=spec.dtype, device="cpu", pin_memory=True)
    return torch.full(spec.shape, value, dtype=spec.dtype, device=owner.device)
