"""Runs a step on torch's tensors: on the CPU by their addresses, on a GPU by Triton, or through DLPack."""

from ._batch import Launcher, in_cpu_kernels, in_triton
from ._host import check_process, on_host, precision, together
from ._jobs import ByAddress, Job, Routine, prepare, run

__all__ = [
    "ByAddress",
    "Job",
    "Launcher",
    "Routine",
    "check_process",
    "in_cpu_kernels",
    "in_triton",
    "on_host",
    "precision",
    "prepare",
    "run",
    "together",
]
