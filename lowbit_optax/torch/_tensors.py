"""Types and arrays across the border between torch and JAX, and the pieces of a DTensor."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parameter import is_lazy

from ..trees import Shaped

FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # the types of weight whose state is quantized
DOUBLES = (torch.float64, torch.complex128)
# torch has no collectives for these, so their bits are kept in other types. Bytes make the last axis twice as long.
_KEPT_AS = {torch.uint16: torch.uint8, torch.uint32: torch.int32}


class Spec(NamedTuple):
    """The shape and type of a tensor, and the type that JAX reads its bits as."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    in_jax: np.dtype

    @classmethod
    def of(cls, array: torch.Tensor | Shaped) -> "Spec":
        if isinstance(array, torch.Tensor):
            return cls.of_type(array.shape, array.dtype)
        dtype = _KEPT_AS.get(_torch_dtype(array.dtype), _torch_dtype(array.dtype))
        return cls(_viewed(array.shape, array.dtype, dtype), dtype, array.dtype)

    @classmethod
    def of_type(cls, shape: Sequence[int], dtype: torch.dtype) -> "Spec":
        return cls(tuple(shape), dtype, jax_dtype(dtype))

    @property
    def struct(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(_viewed(self.shape, self.dtype, self.in_jax), self.in_jax)

    def fits(self, tensor: object) -> bool:
        return isinstance(tensor, torch.Tensor) and tensor.shape == self.shape and tensor.dtype == self.dtype

    def check(self, tensor: object, what: str) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"{what} is a {type(tensor).__name__}, not a tensor.")
        if not self.fits(tensor):
            raise ValueError(f"{what} is {tensor.dtype} {tuple(tensor.shape)}, but must be {self.dtype} {self.shape}.")


def _viewed(shape: tuple[int, ...], old: torch.dtype | np.dtype, new: torch.dtype | np.dtype) -> tuple[int, ...]:
    return (*shape[:-1], *(size * old.itemsize // new.itemsize for size in shape[-1:]))


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))


@functools.cache
def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def to_jax(tensor: torch.Tensor, dtype: np.dtype | None = None) -> jax.Array:
    """A JAX array on the tensor's memory, where its layout allows that, with its bits read as `dtype`."""
    tensor = tensor.detach().contiguous()
    tensor = tensor if dtype is None else tensor.view(_torch_dtype(dtype))
    if not tensor.is_cpu:
        return jax.dlpack.from_dlpack(tensor)
    # DLPack calls pinned memory CUDA's, and JAX would put it on the first GPU.
    array = tensor.view(-1).view(torch.uint8).numpy().view(jax_dtype(tensor.dtype)).reshape(tensor.shape)
    return jax.device_put(array, jax.local_devices(backend="cpu")[0], may_alias=True)


def to_torch(array: jax.Array) -> torch.Tensor:
    """A tensor on the array's memory, which stays JAX's and must not be written."""
    tensor = torch.from_dlpack(array)
    return tensor.view(_KEPT_AS[tensor.dtype]) if tensor.dtype in _KEPT_AS else tensor


def made_current(device: torch.device) -> torch.cuda.device:
    """Makes a GPU torch's current one. For the CPU it does nothing."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor as pairs of real numbers, which is how torch.optim steps it."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def real_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)


def shape_so_far(param: torch.Tensor) -> tuple[int, ...]:
    """A lazy module's parameter has no shape before the first forward pass."""
    return (0,) if is_lazy(param) else tuple(param.shape)


def is_flattened(param: torch.Tensor) -> bool:
    """Whether FSDP1 manages it, as a slice of a flat tensor."""
    return getattr(param, "_fsdp_flattened", False)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This process's part of a tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def from_local(part: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The reverse of `local`, for a tensor that is shaped and split as `like` is."""
    if not isinstance(like, DTensor):
        return part
    stride = torch.empty(like.shape, device="meta").stride()
    return DTensor.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=stride)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """All of a tensor. For a DTensor this is a collective."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def split_like(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A whole tensor, which every process holds, split as `like` is. It may share the tensor's memory."""
    if not isinstance(like, DTensor) or tensor.ndim != like.ndim:
        return tensor
    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def split_axes(tensor: torch.Tensor) -> dict[int, int]:
    """Into how many shards each split axis of a DTensor is cut."""
    ways: dict[int, int] = {}
    if isinstance(tensor, DTensor):
        for size, placement in zip(tensor.device_mesh.shape, tensor.placements):
            if (axis := getattr(placement, "dim", None)) is not None:
                ways[axis] = ways.get(axis, 1) * size
    return ways
