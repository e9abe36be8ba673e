"""Remembers a parameter's last job, so that a step of hundreds need not check and look up everything again."""

import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ._jobs import Job


class Repeat:
    """A job that ran on its tensors as they were. It keeps none of them alive."""

    def __init__(self, job: Job, param: torch.Tensor, state: Mapping[str, Any], keys: Sequence[str]) -> None:
        self._routine, self._addresses, self._on_host = job.routine, job.addresses[:-1], job.on_host
        self._keys, self._state = keys, [weakref.ref(state[key]) for key in keys]
        self._is_split = isinstance(param, DTensor)
        self._traits = _traits(job.tensors[0], job.tensors[-1])

    def job(self, param: Any, gradient: Any, state: Mapping[str, Any], numbers: Sequence[float]) -> Job | None:
        """The job again, if all is as it was but for the gradient's address."""
        tensors = list(map(state.get, self._keys))
        if len(state) != len(tensors) or not all(map(operator.is_, tensors, map(operator.call, self._state))):
            return None
        tensors = [param, *tensors, gradient]
        try:
            if self._is_split:
                if gradient.placements != param.placements:
                    return None
                tensors = [x.to_local() if isinstance(x, DTensor) else x for x in tensors]  # type: ignore[union-attr]
            addresses = list(map(torch.Tensor.data_ptr, tensors))  # type: ignore[arg-type]
        except (RuntimeError, TypeError):  # A sparse gradient, or state that is no tensor.
            return None
        if addresses[:-1] != self._addresses or _traits(tensors[0], tensors[-1]) != self._traits:
            return None
        return Job(self._routine, tensors, numbers, addresses, self._on_host)  # type: ignore[arg-type]


def _traits(param: Any, gradient: Any) -> tuple[Any, ...]:
    return (
        param.shape,
        param.dtype,
        param.is_contiguous(),
        gradient.shape,
        gradient.dtype,
        gradient.is_contiguous(),
        gradient.get_device(),
    )
