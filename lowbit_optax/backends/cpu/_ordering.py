"""Finds what a kernel has to wait for before it overwrites a weight that the caller's backward pass reads.

XLA's CPU compiler copies a weight, twice, unless every read of it comes before the write in the flow of data. A read
is followed by the gradients of the layers below it, so a kernel that waits for one of those needs no copy.
"""

import collections
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend import core
from jax.interpreters.partial_eval import DynamicJaxprTracer

# XLA inlines these, so one result of theirs can be ready before another.
_CALLS = {"jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call"}


def is_computed(array: Any) -> bool:
    """Whether it is the result of an operation in the function being traced, and not an argument of it."""
    return isinstance(array, DynamicJaxprTracer) and array.parent is not None


def _is_argument(array: Any) -> bool:
    return isinstance(array, DynamicJaxprTracer) and isinstance(array.val, core.Var) and array.parent is None


def waits(overwritten: Mapping[int, Any], computed: Mapping[int, Any]) -> dict[int, tuple[int, ...]]:
    """For each key of `overwritten`, the keys of the earliest `computed` arrays that come after all reads of it."""
    flow = _Flow()
    known = {x.val: _Past(views=frozenset([key])) for key, x in overwritten.items() if _is_argument(x)}
    for eqn in _ancestors(list(computed.values())):
        known.update(zip(eqn.outvars, flow.through(eqn, [_past(known, x.val) for x in eqn.in_tracers])))
    in_order = sorted(((known[x.val].reads, key) for key, x in computed.items()), key=lambda pair: pair[0].bit_count())

    def cover(missing: int) -> Iterator[int]:
        for reads, key in in_order:
            if reads & missing:
                missing &= ~reads
                yield key

    return {key: tuple(cover(reads)) for key, reads in flow.reads.items()}


class _Past(NamedTuple):
    """What went into a value.

    Attributes:
        views: The weights that it is made of, if it is made of nothing else, as a transpose is. XLA may put off
            computing such a value until it is used.
        reads: A bit for each read of a weight that has to come before it.
    """

    views: frozenset[int] = frozenset()
    reads: int = 0


class _Flow:
    """Numbers the operations that combine a weight with other data. `reads` has each weight's, as bits."""

    def __init__(self) -> None:
        self.reads: dict[int, int] = collections.defaultdict(int)
        self._bit = 1

    def through(self, eqn: Any, inputs: Sequence[_Past]) -> list[_Past]:
        if eqn.primitive.name in _CALLS:
            jaxpr = next(iter(core.jaxprs_in_params(eqn.params)))
            known = dict(zip(jaxpr.invars, inputs))
            for inner in jaxpr.eqns:
                known.update(zip(inner.outvars, self.through(inner, [_past(known, atom) for atom in inner.invars])))
            return [_past(known, atom) for atom in jaxpr.outvars]
        views = frozenset().union(*(past.views for past in inputs))
        reads = functools.reduce(operator.or_, (past.reads for past in inputs), 0)
        if views and any(atom.aval.shape and not past.views for atom, past in zip(eqn.invars, inputs)):
            for key in views:
                self.reads[key] |= self._bit
            views, reads, self._bit = frozenset(), reads | self._bit, self._bit << 1
        return [_Past(views, reads)] * len(eqn.outvars)


def _past(known: Mapping[Any, _Past], atom: Any) -> _Past:
    return _Past() if isinstance(atom, core.Literal) else known.get(atom, _Past())


def _ancestors(arrays: list[Any]) -> Iterator[Any]:
    """The traced operations that lead to `arrays`, each after those that it needs."""
    seen, stack = set(), [(array.parent, False) for array in arrays]
    while stack:
        eqn, is_ready = stack.pop()
        if is_ready:
            yield eqn
        elif eqn is not None and id(eqn) not in seen:
            seen.add(id(eqn))
            stack += [(eqn, True), *((x.parent, False) for x in eqn.in_tracers)]
