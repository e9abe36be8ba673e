"""Runs steps on tensors, whatever their layout and place."""

import collections
import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch.distributed.tensor import DTensor

from ... import fusion
from ...backends import cpu
from ...blocks import UnsupportedError
from .._tensors import DOUBLES, Spec, split_like, whole
from ._batch import Launcher, in_cpu_kernels, in_triton
from ._dlpack import ThroughDLPack
from ._host import on_host, open_for, precision
from ._in_place import InPlace
from ._script import Script


class Routine:
    """A compiled `function(arrays, numbers)`, whose results overwrite the first `written` arrays.

    Attributes:
        launcher: What runs it if it can be made a script, or None not to try.
        runner: The first of these that can run it: kernels alone, the CPU kernel among XLA's work, and JAX itself.
    """

    runner: Script | InPlace | ThroughDLPack

    def __init__(
        self,
        function: Callable[[list[jax.Array], list[jax.Array]], list[jax.Array]],
        specs: Sequence[Spec],
        written: int,
        numbers: int,
        device: torch.device,
        launcher: Launcher | None,
    ) -> None:
        is_double = any(spec.dtype in DOUBLES for spec in specs)
        if is_double:  # No kernel takes 64 bits, and XLA on the host needs no plugin.
            device, launcher = torch.device("cpu"), None
        self.specs, self.written, self.device, self.launcher = specs, written, device, launcher

        @on_host()
        def scheduled() -> tuple[fusion.Graph, fusion.Schedule]:
            floats = [jax.ShapeDtypeStruct((), np.float64 if is_double else np.float32)] * numbers
            with precision(specs):
                graph, _, _ = fusion.trace(function)([spec.struct for spec in specs], floats)
            return graph, fusion.schedule(graph, fusion.Memory(spare=frozenset(graph.inputs), in_kernels=True))

        if launcher is in_triton:
            with contextlib.suppress(NotImplementedError):
                self.runner = Script.of(*scheduled(), numbers)
                return
        open_for(device)  # before the trace that is kept, which may hold arrays
        graph, plan = scheduled()
        if launcher is in_cpu_kernels:
            with contextlib.suppress(NotImplementedError):
                cpu.Launches([])  # raises if there are none for this machine
                self.runner = Script.of(graph, plan, numbers)
                return
        if device.type == "cpu" and not is_double:
            with contextlib.suppress(UnsupportedError):
                self.runner = InPlace(graph, plan, numbers)
                return
        # The core chooses the back end, and warns if it has to take a slow one.
        self.runner = ThroughDLPack(graph, specs, written, device)

    def resized(self, specs: Sequence[Spec]) -> "Routine | None":
        """An elementwise routine for a first tensor of another shape, unless that needs another trace."""
        if not isinstance(self.runner, Script) or self.runner.scratch:
            return None
        routine = copy.copy(self)
        routine.specs, routine.runner = specs, self.runner.resized(specs[0].shape)
        return routine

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
    """

    routine: Routine
    tensors: list[torch.Tensor]
    numbers: Sequence[float]
    addresses: list[int]

    @classmethod
    def of(cls, routine: Routine, tensors: list[torch.Tensor], numbers: Sequence[float]) -> "Job":
        return cls(routine, tensors, numbers, [tensor.data_ptr() if routine.takes(tensor) else 0 for tensor in tensors])

    @property
    def is_by_address(self) -> bool:
        return all(self.addresses) and not isinstance(self.routine.runner, ThroughDLPack)


class ByAddress:
    """Jobs for kernels that take addresses, in batches: one for each device's scripts, and one for each other routine.

    Attributes:
        addresses: Those of all the jobs, in order.
    """

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.addresses = np.array([address for job in jobs for address in job.addresses], np.int64)
        addresses, numbers = itertools.count(), itertools.count()
        batches: dict[Any, tuple[list[Any], list[int], list[int]]] = collections.defaultdict(lambda: ([], [], []))
        for routine, tensors, given, _ in jobs:
            is_script = isinstance(routine.runner, Script)
            batch = batches[routine.launcher if is_script else routine.runner, routine.device]
            batch[0].append(routine.runner)
            batch[1].extend(itertools.islice(addresses, len(tensors)))
            batch[2].extend(itertools.islice(numbers, len(given)))
        self._batches = [(key, tuple(x), np.array(y), np.array(z)) for key, (x, y, z) in batches.items()]
        self._offloading = {
            routine.device
            for routine, tensors, _, own in jobs
            if routine.device.type != "cpu" and any(address and x.is_cpu for x, address in zip(tensors, own))
        }

    def prepare(self, numbers: np.ndarray) -> Callable[[], None]:
        """Compiles what the jobs need, and returns the function that runs them with these float32 numbers."""
        starts = [
            functools.partial(start, self.addresses[places], numbers[theirs])
            if isinstance(start, InPlace)
            else start(runners, self.addresses[places], numbers[theirs], device)
            for (start, device), runners, places, theirs in self._batches
        ]

        def run() -> None:
            for start in starts:
                start()
            for device in self._offloading:  # The host's memory has no stream to keep its readers in order.
                torch.cuda.current_stream(device).synchronize()

        return run


def prepare(jobs: Iterable[Job]) -> list[Callable[[], None]]:
    """The functions that run the jobs. Those that need copies go one at a time, to bound the copies' memory."""
    starts: list[Callable[[], None]] = []
    direct, through_dlpack = [], collections.defaultdict(list)
    for job in jobs:
        runner = job.routine.runner
        if job.is_by_address:
            direct.append(job)
        elif isinstance(runner, ThroughDLPack) and all(job.addresses):
            through_dlpack[runner].append(job)
        else:
            if isinstance(runner, Script):  # A kernel that fails its check must do so before anything is written.
                _by_address([job])
            starts.append(functools.partial(_run_on_copies, job))
    for runner, batch in through_dlpack.items():
        starts.append(functools.partial(runner, [job.tensors for job in batch], [job.numbers for job in batch]))
    return [_by_address(direct), *starts] if direct else starts


def run(jobs: Iterable[Job]) -> None:
    for start in prepare(jobs):
        start()


def _by_address(jobs: Sequence[Job]) -> Callable[[], None]:
    return ByAddress(jobs).prepare(np.array([number for job in jobs for number in job.numbers], np.float32))


def _run_on_copies(job: Job) -> None:
    routine = job.routine
    copies = [
        tensor if address else torch.empty(spec.shape, dtype=spec.dtype, device=routine.device).copy_(whole(tensor))
        for tensor, address, spec in zip(job.tensors, job.addresses, routine.specs)
    ]
    run([Job.of(routine, copies, job.numbers)])
    for tensor, stepped in zip(job.tensors[: routine.written], copies):
        if isinstance(tensor, DTensor):
            tensor.to_local().copy_(split_like(stepped, tensor).to_local())  # type: ignore[attr-defined]
        elif stepped is not tensor:
            tensor.copy_(stepped)
