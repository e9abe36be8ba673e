"""Remembers a step, so that the next need not look up and check each of hundreds of parameters in Python."""

import itertools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from .._tensors import local
from ..launch import ByAddress, Job
from ._recipe import Recipe

_gradient, _shape, _dtype = map(operator.attrgetter, ("grad", "shape", "dtype"))


class Stepped(NamedTuple):
    """A group's part in a step: its rule, its numbers, and the parameters that have gradients."""

    recipe: Recipe
    numbers: Sequence[float]
    params: Sequence[torch.Tensor]


def can_repeat(param: torch.Tensor, job: Job) -> bool:
    """Whether the job runs on the parameter and its gradient themselves, by their addresses."""
    return job.is_by_address and job.tensors[0] is local(param) and job.tensors[-1] is local(_gradient(param))


class Repeat:
    """Some of a step's jobs. It keeps none of their gradients or state alive.

    Attributes:
        covered: The `id` of each parameter that it steps.
    """

    def __init__(self, groups: Sequence[Stepped], jobs: Mapping[int, Job], states: Mapping[Any, Any]) -> None:
        """`jobs` are by the `id` of their parameters, in the groups' order."""
        self.covered = frozenset(jobs)
        by_group = [[x for x in dict.fromkeys(group.params) if id(x) in jobs] for group in groups]
        self._params, self._counts = list(itertools.chain(*by_group)), list(map(len, by_group))
        self._is_split = any(isinstance(param, DTensor) for param in self._params)
        self._work = ByAddress(list(jobs.values()))
        self._gradients = np.cumsum([len(job.addresses) for job in jobs.values()]) - 1
        self._traits, _ = self._observe(groups, states)
        # A tensor that has gone may have left its `id` and its address to another.
        self._gone: list[Any] = []
        self._watched = [weakref.ref(x, self._gone.append) for param in self._params for x in states[param].values()]

    def prepare(self, groups: Sequence[Stepped], states: Mapping[Any, Any]) -> Callable[[], None] | None:
        """The function that runs the jobs again, if all is as it was but for the numbers and gradients' addresses."""
        try:
            traits, addresses = self._observe(groups, states)
        except (AttributeError, RuntimeError, TypeError):  # What is no plain tensor gets its message the long way.
            return None
        if self._gone or traits != self._traits:
            return None
        self._work.addresses[self._gradients] = addresses
        numbers = [np.tile(np.array(group.numbers, np.float32), count) for group, count in zip(groups, self._counts)]
        return self._work.prepare(np.concatenate(numbers))

    def _observe(self, groups: Sequence[Stepped], states: Mapping[Any, Any]) -> tuple[list[Any], list[int]]:
        """All that the jobs depend on, and the gradients' addresses. Each loop here runs in C."""
        params, gradients = self._params, list(map(_gradient, self._params))
        state = list(itertools.chain.from_iterable(map(dict.values, map(states.get, params))))  # type: ignore[arg-type]
        traits: list[Any] = [[(group.recipe, *map(id, group.params)) for group in groups], list(map(id, state))]
        if self._is_split:
            traits.append([getattr(gradient, "placements", None) for gradient in gradients])
            params, gradients, state = (list(map(local, tensors)) for tensors in (params, gradients, state))
        addresses, both = list(map(torch.Tensor.data_ptr, gradients)), params + gradients
        traits += [list(map(trait, both)) for trait in (_shape, _dtype, torch.Tensor.is_contiguous)]
        traits += [list(map(torch.Tensor.data_ptr, params + state)), list(map(torch.Tensor.get_device, gradients))]
        return [*traits, all(addresses)], addresses
