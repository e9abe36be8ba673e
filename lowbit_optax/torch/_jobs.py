"""Runs steps on tensors, whatever their layout and place."""

import collections
import contextlib
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from ..blocks import UnsupportedError
from ._dlpack import ThroughDLPack
from ._in_place import InPlace
from ._tensors import Spec, split_like, whole

_CPU, _is_cpu = torch.device("cpu"), operator.attrgetter("is_cpu")


class Routine:
    """A compiled `function(arrays, numbers)`, whose results overwrite the first `written` arrays."""

    def __init__(
        self, function: Callable[..., Any], specs: Sequence[Spec], written: int, numbers: int, device: torch.device
    ) -> None:
        self.specs, self.written, self.device = specs, written, device
        self.through_dlpack = ThroughDLPack(function, specs, written)
        self.run: InPlace | ThroughDLPack = self.through_dlpack
        if device.type == "cpu":
            # Otherwise the core chooses the back end, and warns if it has to take a slow one.
            with contextlib.suppress(UnsupportedError):
                self.run = InPlace(function, specs, numbers)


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
        if _are_ready(job.tensors, job.routine.device):
            batches[job.routine].append(job)
        else:
            _run_on_copies(job)
    for routine, batch in batches.items():
        routine.run([job.tensors for job in batch], [job.numbers for job in batch])


def _are_ready(tensors: Sequence[torch.Tensor], device: torch.device) -> bool:
    """Whether a kernel can use them as they are. On small tensors, loops in Python would cost more than it does."""
    return (
        DTensor not in map(type, tensors)
        and all(map(torch.Tensor.is_contiguous, tensors))
        and all(map(torch.Tensor.data_ptr, tensors))  # Wrappers have no address.
        and all(map(_is_cpu if device == _CPU else lambda tensor: tensor.device == device, tensors))
    )


def _run_on_copies(job: Job) -> None:
    device = job.routine.device
    copies = [
        tensor if _are_ready([tensor], device) else torch.empty(spec.shape, dtype=spec.dtype, device=device)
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
