"""The role of each array of state.

Only two kinds bear rounding: a signed average of gradients, and a non-negative statistic of them that ends under a
root or in a denominator. A claim must hold in every case of the update, so a branch that is first taken at step
100,000 counts as much as any other.
"""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from .. import _trees
from ._expressions import Expression
from ._idle import Clocks, is_idle
from ._partners import bounds
from ._reader import Reading
from ._sums import CONSTANT, Case, Certainty
from ._weights import copies_of_weights

_ROOTS = {"sqrt", "rsqrt", "cbrt", "log", "pow", "power", "reciprocal"}


class Role(NamedTuple):
    """What one array of state is. Other arrays are named by their paths.

    Attributes:
        exact: Why it must not be rounded, or "" if it may be.
        signed: Whether it may be negative.
        forgets: Whether an error in it dies away, as in an average.
        decay: The share of it left after a step with no gradient, if that is a plain number.
        bounds: The non-negative state whose root it cannot outgrow.
        partners: Those of `bounds` that it meets in an update. It may be divided by one's root for storage.
        peak: Whether it is a running maximum or feeds one.
        idle: Whether some updates leave all of it as it was, or some of its elements.
        clock: If they do, the rule's own count of the other updates, if it has one.
        gradients: The parameters whose gradients feed it.
    """

    exact: str = ""
    signed: bool = False
    forgets: bool = False
    decay: float | None = None
    bounds: Sequence[str] = ()
    partners: Sequence[str] = ()
    peak: Literal["", "maximum", "feeds_maximum"] = ""
    idle: Literal["", "whole", "part"] = ""
    clock: str | None = None
    gradients: tuple[str, ...] = ()


def find_roles(update: Reading, starts: Mapping[str, float | None]) -> dict[str, Role]:
    """The role of each array in `starts`, which has the constant that it starts as, or None.

    `update` is of a function from the gradients, the state and the parameters to the updates and the new state.
    """
    old = _trees.by_name(update.inputs[1])
    successors = dict(zip(old, jax.tree.leaves(update.outputs[1]), strict=True))
    places = {old[place]: place for place in starts}
    facts = _Facts(
        update, {x: successors[place] for x, place in places.items()}, {old[p]: x for p, x in starts.items()}
    )
    roles = {state: facts.role(state) for state in places}

    if idle := [state for state, role in roles.items() if role.idle]:
        types = dict(zip(old, jax.tree.leaves(update.shapes[1])))
        clocks = Clocks({place: (x, successors[place]) for place, x in old.items() if _is_count(x, types[place])})
        roles |= {state: roles[state]._replace(clock=clocks.of(state, facts.successors[state])) for state in idle}

    statistics = collections.defaultdict(list)
    for state in filter(facts.positive.__contains__, places):
        statistics[roles[state].gradients].append(state)
    for state, role in roles.items():
        if role.signed and starts[places[state]] == 0:
            new = facts.successors
            found = [x for x in statistics[role.gradients] if bounds(x, new[x], state, new[state])]
            met = [x for x in found if not roles[x].exact and facts.reaches[x] & facts.reaches[state]]
            roles[state] = role._replace(bounds=[places[x] for x in found], partners=[places[x] for x in met])
    return {places[state]: role for state, role in roles.items()}


class _Facts:
    """What holds of a whole update.

    Attributes:
        positive: The state that can never be negative.
        reaches: For each array of state, the updates that are a function of it.
        rooted: The state under a root or in a denominator that cannot be negative.
        fragile: The state in a difference there, which rounding could take to zero or below.
    """

    def __init__(
        self, update: Reading, successors: Mapping[Expression, Expression], starts: Mapping[Expression, float | None]
    ) -> None:
        self.successors = successors
        self.paths = {x: path for path, x in _trees.by_name(update.inputs[0]).items()}
        self.positive = {state for state, start in starts.items() if start is not None and start >= 0}
        while doubtful := {state for state in self.positive if not successors[state].is_non_negative(self.positive)}:
            self.positive -= doubtful

        updates = jax.tree.leaves(update.outputs[0])
        self.reaches: dict[Expression, set[Expression]] = {state: set() for state in successors}
        by_sources = {x.sources: x for x in updates}  # Under `flatten` they are many, and all alike.
        for sources, x in by_sources.items():
            for state in sources & successors.keys():
                self.reaches[state].add(x)
        direct = [state for state in successors if self.reaches[state]]
        self.used = {*direct, *(source for state in direct for source in successors[state].sources)}

        self.rooted: set[Expression] = set()
        self.fragile: set[Expression] = set()
        clipped: dict[Expression, frozenset[Expression]] = {}
        for step in update.steps:
            inherited = [clipped[arg] for arg in step.args if arg in clipped]
            if step.op in ("max", "abs"):
                inherited += [arg.sources for arg in step.args if any(map(self._is_difference, arg.cases))]
            if inherited and not step.is_scalar:
                clipped[step] = frozenset().union(*inherited)
            if step.op in _ROOTS:
                x = step.args[0]
                (self.rooted if x.is_non_negative(self.positive) else self.fragile).update(x.sources)
                self.fragile.update(clipped.get(x, ()))

        self.weights = {x for x in jax.tree.leaves(update.inputs[2]) if isinstance(x, Expression)}
        copies = {state for state, start in starts.items() if start is None}
        self.copies = copies_of_weights(update.steps, updates, successors, self.paths.keys(), self.weights, copies)
        self.maxima = {state for state, new in successors.items() if _is_running_maximum(state, new)}
        self.feeders = {source for state in self.maxima for source in successors[state].sources} & self.positive

    def role(self, state: Expression) -> Role:
        new, signed = self.successors[state], state not in self.positive
        gradients = tuple(sorted(self.paths[source] for source in new.sources if source in self.paths))
        idle = [case for case in new.cases if is_idle(state, case)]
        active = [case for case in new.cases if not is_idle(state, case)]
        gains = [case.factor(state) for case in active]
        is_plain = all(gain.certainty == Certainty.FIXED for gain in gains) and not _is_switched(state, idle)
        forgets = all(_forgets(state, case) for case in active)

        is_fed = state in self.used and state in new.sources and self._is_fed(state)
        if state in self.copies or (
            not self.weights.isdisjoint(new.sources) and not (gradients and state in self.used)
        ):
            exact = "weights"
        elif state in self.fragile:
            exact = "difference"
        elif signed:
            # What is wiped now and then is an accumulator, which is there to be exact.
            is_average = forgets and any(state in case.terms for case in active) and all(case.terms for case in active)
            exact = "" if is_fed and is_average and not _holds_products(new) else "unclear"
        else:
            exact = "" if is_fed and state in self.rooted else "unclear"
        is_partly_idle = any(not choice.is_scalar for case in idle for choice, _ in case.when)
        return Role(
            exact,
            signed,
            forgets,
            max((gain.value for gain in gains), default=None) if is_plain else None,
            peak="maximum" if state in self.maxima else "feeds_maximum" if state in self.feeders else "",
            idle="part" if is_partly_idle else "whole" if idle else "",
            gradients=gradients,
        )

    def _is_fed(self, state: Expression) -> bool:
        """Whether gradients reach it, if only by way of other state. What nothing feeds has yet to show its sign."""
        seen, waiting = set(), [state]
        while waiting and (source := waiting.pop()) not in self.paths:
            if source not in seen and source in self.successors:
                waiting += self.successors[source].sources
            seen.add(source)
        return source in self.paths

    def _is_difference(self, case: Case) -> bool:
        """Whether it is like a variance: a statistic, less something non-negative that also comes from the state."""
        stored = [
            term for term in case.terms if term is not CONSTANT and not self.successors.keys().isdisjoint(term.sources)
        ]
        taken = [term for term in stored if case.factor(term).value < 0 and term.is_non_negative(self.positive)]
        return bool(taken) and any(term in self.positive and term not in taken for term in stored)


def _is_count(x: Any, aval: Any) -> bool:
    return isinstance(x, Expression) and aval.shape == () and jax.dtypes.issubdtype(aval.dtype, np.integer)


def _is_switched(state: Expression, cases: Collection[Case]) -> bool:
    return any(case.factor(state).certainty != Certainty.FIXED for case in cases)


def _forgets(state: Expression, case: Case) -> bool:
    gain = case.factor(state)
    is_linear = all(term in (state, CONSTANT) or state not in term.sources for term in case.terms)
    return is_linear and (not gain.known or 0 <= gain.value < 1)


def _is_running_maximum(state: Expression, new: Expression) -> bool:
    maxima = (term for case in new.cases for term in case.terms if term is not CONSTANT and term.op == "max")
    return any(is_idle(state, case) for term in maxima for arg in term.args for case in arg.cases)


def _holds_products(new: Expression) -> bool:
    """Whether it averages a matrix times itself, as Shampoo does. Rounding would swamp the small eigenvalues."""
    terms = (_unmoved(term) for case in new.cases for term in case.terms if term is not CONSTANT)
    return any(term.op == "dot_general" and len(set(map(_unmoved, term.args))) == 1 for term in terms)


def _unmoved(x: Expression) -> Expression:
    while x.op in ("transpose", "scale"):
        x = x.args[-1]
    return x
