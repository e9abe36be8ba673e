"""Runs steps on tensors, whatever their layout and place."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch.distributed.tensor import DTensor

from .. import fusion
from ._batch import Batch, Run
from ._dlpack import ThroughDLPack
from ._host import on_host
from ._in_place import InPlace
from ._script import Script
from ._tensors import Spec, split_like, whole


class Routine:
    """A compiled `function(arrays, numbers)`, whose results overwrite the first `written` arrays.

    Attributes:
        runner: The first of these that can run it: Triton's kernels, the CPU kernel, and JAX itself.
    """

    runner: Script | InPlace | ThroughDLPack

    def __init__(
        self,
        function: Callable[..., Any],
        specs: Sequence[Spec],
        written: int,
        numbers: int,
        device: torch.device,
        in_triton: bool,
    ) -> None:
        self.specs, self.written, self.device = specs, written, device
        with on_host():
            floats = [jax.ShapeDtypeStruct((), np.float32)] * numbers
            graph, _, _ = fusion.trace(function)([spec.struct for spec in specs], floats)
        plan = fusion.schedule(graph, fusion.Memory(spare=frozenset(graph.inputs), in_kernels=True))
        # Otherwise the core chooses the back end, and warns if it has to take a slow one.
        with contextlib.suppress(NotImplementedError):
            if in_triton or device.type == "cpu":
                self.runner = Script.of(graph, plan, numbers) if in_triton else InPlace(graph, plan, numbers)
                return
        self.runner = ThroughDLPack(graph, specs, written, device)

    def takes(self, tensor: torch.Tensor) -> bool:
        """Whether it can use the tensor as it is. A GPU's kernels reach pinned memory too."""
        if isinstance(tensor, DTensor) or not tensor.is_contiguous() or not tensor.data_ptr():  # Wrappers have none.
            return False
        return tensor.device == self.device or (isinstance(self.runner, Script) and tensor.is_pinned())


class Job(NamedTuple):
    """One run of a routine.

    Attributes:
        tensors: One for each of the routine's specs, already checked against it. A DTensor is gathered.
        numbers: The hyperparameters.
        addresses: The tensors', with 0 for each that has to be copied.
        on_host: Whether a GPU will write to the host's memory.
    """

    routine: Routine
    tensors: list[torch.Tensor]
    numbers: Sequence[float]
    addresses: list[int]
    on_host: bool

    @classmethod
    def of(cls, routine: Routine, tensors: list[torch.Tensor], numbers: Sequence[float]) -> "Job":
        addresses = [tensor.data_ptr() if routine.takes(tensor) else 0 for tensor in tensors]
        on_host = any(address and x.device != routine.device for address, x in zip(addresses, tensors))
        return cls(routine, tensors, numbers, addresses, on_host)


def run(jobs: Iterable[Job]) -> None:
    """Runs the jobs. Those that need copies go one at a time, which bounds the memory that the copies take."""
    batches: dict[Any, list[Job]] = collections.defaultdict(list)
    alone = []
    for job in jobs:
        routine = job.routine
        if 0 in job.addresses:
            alone.append(job)
        else:
            batches[routine.device if isinstance(routine.runner, Script) else routine].append(job)
    ready = list(map(_prepare, batches.values()))
    for job in alone:
        _prepare([job])  # A kernel that fails its check must do so before anything is written.
    for start in ready:
        start()
    for job in alone:
        _run_on_copies(job)
    # The host's memory has no stream to keep its readers in order.
    for device in {job.routine.device for batch in (*batches.values(), alone) for job in batch if job.on_host}:
        torch.cuda.current_stream(device).synchronize()


def _prepare(jobs: Sequence[Job]) -> Callable[[], None]:
    """The function that runs jobs of one routine, or any that have scripts for one device."""
    routine = jobs[0].routine
    if isinstance(routine.runner, Script):
        return Batch([Run(job.routine.runner, job.addresses, job.numbers) for job in jobs], routine.device)  # type: ignore[arg-type]
    arrays: Any = [job.addresses if isinstance(routine.runner, InPlace) else job.tensors for job in jobs]
    return functools.partial(routine.runner, arrays, [job.numbers for job in jobs])


def _run_on_copies(job: Job) -> None:
    routine = job.routine
    copies = [
        tensor if address else torch.empty(spec.shape, dtype=spec.dtype, device=routine.device).copy_(whole(tensor))
        for tensor, address, spec in zip(job.tensors, job.addresses, routine.specs)
    ]
    _prepare([Job.of(routine, copies, job.numbers)])()
    for tensor, copy in zip(job.tensors[: routine.written], copies):
        if isinstance(tensor, DTensor):
            tensor.to_local().copy_(split_like(copy, tensor).to_local())  # type: ignore[attr-defined]
        elif copy is not tensor:
            tensor.copy_(copy)
