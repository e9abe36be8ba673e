"""Runs a step on torch's tensors: on the CPU by their addresses, on a GPU by Triton, or through DLPack."""

from ._host import check_process, on_host, precision, together
from ._jobs import ByAddress, Job, Routine, prepare, run

__all__ = ["ByAddress", "Job", "Routine", "check_process", "on_host", "precision", "prepare", "run", "together"]
