"""Runs a function on tensors of any device that JAX has: in by DLPack, and back by a copy into torch's own storage."""

from collections.abc import Sequence

import jax
import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from ... import fusion
from ...backends import is_out_of_memory
from .._tensors import DOUBLES, Spec, made_current, to_jax, to_torch
from ._host import precision

_IN_FLIGHT = 2**27  # bytes of results, past which they are copied back before more are made
_ALIGNMENT = {"cpu": 64, "cuda": 256}  # XLA's, and Mosaic GPU's

# Importing a tensor costs more than a small kernel does, so the state's handles are kept. A weight's is not: it would
# hold on to the device's memory after `model.to("cpu")`, which keeps the tensor and swaps its storage.
_handles = WeakIdKeyDictionary()


class ThroughDLPack:
    """A graph of tensors and then floats, whose outputs overwrite the first `written` tensors."""

    def __init__(self, graph: fusion.Graph, specs: Sequence[Spec], written: int, device: torch.device) -> None:
        # JAX may not write over torch's memory, and a kernel that works in place would first be given copies.
        plan = fusion.schedule(graph, fusion.Memory())
        self._run = jax.jit(
            lambda x, numbers: fusion.Executor(graph, plan, [*x, *numbers, *graph.captured.values()]).run()
        )
        self._specs, self._written, self._device = specs, written, device
        self._number = np.float64 if any(spec.dtype in DOUBLES for spec in specs) else np.float32
        self._state = range(len(specs) - written, written)  # between the weights and their gradients

    def __call__(self, tensors: Sequence[Sequence[torch.Tensor]], numbers: Sequence[Sequence[float]]) -> None:
        """Runs once for each row of `tensors`, all of them contiguous and on the device."""
        most = max(_IN_FLIGHT // max(sum(tensor.nbytes for tensor in tensors[0][: self._written]), 1), 1)
        # DLPack orders its work against the current stream of the current device.
        with made_current(self._device), precision(self._specs):
            for first in range(0, len(tensors), most):
                self._batch(tensors[first : first + most], numbers[first : first + most])

    def _batch(self, tensors: Sequence[Sequence[torch.Tensor]], numbers: Sequence[Sequence[float]]) -> None:
        # Each call reads a gradient that was imported just now. That import makes JAX wait for all that torch has
        # queued, the writes to tensors whose handles were kept included.
        arrays = [
            [_imported(tensor, spec, keep=i in self._state) for i, (tensor, spec) in enumerate(zip(row, self._specs))]
            for row in tensors
        ]

        def compute() -> list[list[jax.Array]]:
            return jax.block_until_ready(
                [self._run(row, np.asarray(x, self._number)) for row, x in zip(arrays, numbers)]
            )

        try:
            results = compute()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not is_out_of_memory(error):
                raise
            torch.cuda.empty_cache()  # After a backward pass it may hold all that is free.
            results = compute()
        for row, new in zip(tensors, results):
            for tensor, array in zip(row, new):
                tensor.copy_(to_torch(array))
        if self._device.type == "cuda":  # JAX may reuse the results' memory as soon as they are dropped.
            torch.cuda.current_stream().synchronize()


def _imported(tensor: torch.Tensor, spec: Spec, keep: bool) -> jax.Array:
    address = tensor.data_ptr()
    if address % _ALIGNMENT[tensor.device.type]:
        return to_jax(tensor.clone(), spec.in_jax)
    if not keep:
        return to_jax(tensor, spec.in_jax)
    place, array = _handles.get(tensor, (None, None))
    if place != (address, spec):
        array = to_jax(tensor, spec.in_jax)
        if array.unsafe_buffer_pointer() == address:  # A copy would go stale.
            _handles[tensor] = (address, spec), array
    return array
