"""Runs a function on tensors of any device that JAX has: in by DLPack, and back by a copy into torch's own storage."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from ._tensors import Spec, to_jax, to_torch

_IN_FLIGHT = 2**27  # bytes of results, past which they are copied back before more are made
_ALIGNMENT = 64

# Importing a tensor costs more than a small kernel does, so the state's handles are kept. A weight's is not: it would
# hold on to the device's memory after `model.to("cpu")`, which keeps the tensor and swaps its storage.
_handles = WeakIdKeyDictionary()


class ThroughDLPack:
    """`function(arrays, numbers)`, whose results overwrite the first `written` arrays."""

    def __init__(self, function: Callable[..., Any], specs: Sequence[Spec], written: int) -> None:
        self._run, self._specs, self._written = jax.jit(function), specs, written
        self._state = range(len(specs) - written, written)  # between the weights and their gradients

    def __call__(self, tensors: Sequence[Sequence[torch.Tensor]], numbers: Sequence[Sequence[float]]) -> None:
        """Runs once for each row of `tensors`, all of them contiguous and on one device."""
        device = tensors[0][0].device
        _check_backend(device.type)
        most = max(_IN_FLIGHT // max(sum(tensor.nbytes for tensor in tensors[0][: self._written]), 1), 1)
        # DLPack orders its work against the current stream of the current device.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            for first in range(0, len(tensors), most):
                self._batch(tensors[first : first + most], numbers[first : first + most])

    def _batch(self, tensors: Sequence[Sequence[torch.Tensor]], numbers: Sequence[Sequence[float]]) -> None:
        # Each call reads a gradient that was imported just now. That import makes JAX wait for all that torch has
        # queued, the writes to tensors whose handles were kept included.
        arrays = [
            [_imported(tensor, spec, keep=i in self._state) for i, (tensor, spec) in enumerate(zip(row, self._specs))]
            for row in tensors
        ]
        results = [self._run(row, np.asarray(values, np.float32)) for row, values in zip(arrays, numbers)]
        jax.block_until_ready(results)
        for row, new in zip(tensors, results):
            for tensor, array in zip(row, new):
                tensor.copy_(to_torch(array))
        if tensors[0][0].is_cuda:  # JAX may reuse the results' memory as soon as they are dropped.
            torch.cuda.current_stream().synchronize()


def _imported(tensor: torch.Tensor, spec: Spec, keep: bool) -> jax.Array:
    address = tensor.data_ptr()
    if address % _ALIGNMENT:
        return to_jax(tensor.clone(), spec.in_jax)
    if not keep:
        return to_jax(tensor, spec.in_jax)
    place, array = _handles.get(tensor, (None, None))
    if place != (address, spec):
        array = to_jax(tensor, spec.in_jax)
        if array.unsafe_buffer_pointer() == address:  # A copy would go stale.
            _handles[tensor] = (address, spec), array
    return array


@functools.cache
def _check_backend(platform: str) -> None:
    try:
        jax.local_devices(backend=platform)
    except RuntimeError as error:
        raise RuntimeError(
            f"Weights on {platform} need JAX's plugin for it, such as jax[cuda13] or jax[cuda12]. JAX says: {error}"
        ) from None
