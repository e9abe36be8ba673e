"""Remembers a step, so that the next need not look up and check each of hundreds of parameters in Python."""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from .._tensors import local
from ..launch import ByAddress, Job
from ._dicts import State
from ._keys import DITHER
from ._recipe import GroupRecipe
from ._views import MomentView, Source

_gradient, _shape, _dtype = map(operator.attrgetter, ("grad", "shape", "dtype"))


class Stepped(NamedTuple):
    """A group's part in a step: its rule, its numbers, and the parameters that have gradients."""

    recipe: GroupRecipe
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

    def __init__(
        self,
        groups: Sequence[Stepped],
        jobs: Mapping[int, Job],
        states: Mapping[torch.Tensor, State],
        own: Callable[[State], State],
    ) -> None:
        """`jobs` are by the `id` of their parameters, in the groups' order. `own` leaves out what others keep."""
        self.covered = frozenset(jobs)
        by_group = [[x for x in dict.fromkeys(group.params) if id(x) in jobs] for group in groups]
        self._params, self._counts = list(itertools.chain(*by_group)), list(map(len, by_group))
        self._is_split = any(isinstance(param, DTensor) for param in self._params)
        self._work = ByAddress(list(jobs.values()))
        self._gradients = np.cumsum([len(job.addresses) for job in jobs.values()]) - 1
        self._getters: list[Any] = [_getter(states[param], own(states[param])) for param in self._params]
        tensors = [x for getter, param in zip(self._getters, self._params) for x in getter(states[param])]
        self._is_plain = [not isinstance(local(x), MomentView) for x in tensors]
        # The codes behind the views are held only until any entry goes, which may also leave its `id` to another.
        plain = set(map(id, map(local, tensors)))
        codes = self._codes = [x for job in jobs.values() for x in job.tensors[1:-1] if id(x) not in plain]
        gone: list[object] = []
        self._gone = gone

        def forget(reference: object) -> None:
            codes.clear()
            gone.append(reference)

        self._watched = [weakref.ref(x, forget) for x in tensors]
        self._traits, _ = self._observe(groups, states)

    def prepare(self, groups: Sequence[Stepped], states: Mapping[torch.Tensor, State]) -> Callable[[], None] | None:
        """The function that runs the jobs again, if all is as it was but for the numbers and gradients' addresses."""
        try:
            traits, addresses = self._observe(groups, states)
        except (AttributeError, KeyError, RuntimeError, TypeError):  # The long way deals with whatever has changed.
            return None
        if self._gone or traits != self._traits:
            return None
        self._work.addresses[self._gradients] = addresses
        numbers = [np.tile(np.array(group.numbers, np.float32), count) for group, count in zip(groups, self._counts)]
        return self._work.prepare(np.concatenate(numbers))

    def _observe(
        self, groups: Sequence[Stepped], states: Mapping[torch.Tensor, State]
    ) -> tuple[list[object], list[int]]:
        """All that the jobs depend on, and the gradients' addresses. Each loop here runs in C."""
        params, gradients = self._params, list(map(_gradient, self._params))
        entries: Iterable[Any] = map(operator.call, self._getters, map(states.get, params))
        shown = list(itertools.chain.from_iterable(entries))
        plain = list(itertools.compress(shown, self._is_plain))
        traits: list[object] = [[(group.recipe, *map(id, group.params)) for group in groups], list(map(id, shown))]
        traits.append(Source.writes)
        if self._is_split:
            traits.append([getattr(gradient, "placements", None) for gradient in gradients])
            params, gradients, plain = (list(map(local, tensors)) for tensors in (params, gradients, plain))
        addresses, both = list(map(torch.Tensor.data_ptr, gradients)), params + gradients
        traits += [list(map(trait, both)) for trait in (_shape, _dtype, torch.Tensor.is_contiguous)]
        traits += [
            list(map(torch.Tensor.data_ptr, params + plain + self._codes)),
            list(map(torch.Tensor.get_device, gradients)),
        ]
        return [*traits, all(addresses)], addresses


def _getter(state: State, own: State) -> Callable[[State], Iterable[torch.Tensor]]:
    """Gives our own entries of such a state. `itemgetter` gives a tuple only if it has two keys."""
    return dict.values if len(own) == len(state) else operator.itemgetter(*own, DITHER)
