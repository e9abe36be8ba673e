"""Runs steps on tensors, whatever their layout and place."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from ..blocks import UnsupportedError
from ._dlpack import ThroughDLPack
from ._in_place import InPlace
from ._tensors import Spec, split_like, whole


class Routine:
    """A compiled `function(arrays, numbers)`, whose results overwrite the first `written` arrays."""

    def __init__(
        self, function: Callable[..., Any], specs: Sequence[Spec], written: int, numbers: int, device: torch.device
    ) -> None:
        self.specs, self.written, self.device = specs, written, device
        self.run: InPlace | ThroughDLPack = ThroughDLPack(function, specs, written)
        if device.type == "cpu":
            try:
                self.run = InPlace(function, specs, numbers)
            except UnsupportedError:  # Through DLPack the core chooses a back end, and says so if it is a slow one.
                pass


class Job(NamedTuple):
    """One run of a routine.

    Attributes:
        tensors: One for each of the routine's specs, already checked against it. A DTensor is gathered.
        numbers: The hyperparameters.
    """

    routine: Routine
    tensors: list[torch.Tensor]
    numbers: Sequence[float]


def run(jobs: Iterable[Job]) -> None:
    """Runs the jobs. Those that need copies go one at a time, which bounds the memory that the copies take."""
    batches: dict[Routine, list[Job]] = collections.defaultdict(list)
    for job in jobs:
        device = job.routine.device
        if all(_is_ready(tensor, device) for tensor in job.tensors):
            batches[job.routine].append(job)
        else:
            _run_on_copies(job)
    for routine, batch in batches.items():
        routine.run([job.tensors for job in batch], [job.numbers for job in batch])


def _is_ready(tensor: torch.Tensor, device: torch.device) -> bool:
    # DTensors and other wrappers have no address.
    return tensor.is_contiguous() and tensor.device == device and tensor.data_ptr() != 0


def _run_on_copies(job: Job) -> None:
    device = job.routine.device
    copies = [
        tensor if _is_ready(tensor, device) else torch.empty(spec.shape, dtype=spec.dtype, device=device)
        for tensor, spec in zip(job.tensors, job.routine.specs)
    ]
    pairs = [(i, tensor, copy) for i, (tensor, copy) in enumerate(zip(job.tensors, copies)) if copy is not tensor]
    for _, tensor, copy in pairs:
        copy.copy_(whole(tensor))
    job.routine.run([copies], [job.numbers])
    for position, tensor, copy in pairs:
        if position < job.routine.written and isinstance(tensor, DTensor):
            tensor.to_local().copy_(split_like(copy, tensor).to_local())  # type: ignore[attr-defined]
        elif position < job.routine.written:
            tensor.copy_(copy)
