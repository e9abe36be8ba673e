"""The role of each array of state.

Only two kinds bear rounding: a signed average of gradients, and a non-negative statistic of them that ends under a
root or in a denominator. A claim must hold in every case of the update, so a branch that is first taken at step
100,000 counts as much as any other.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray

from .. import trees
from ._expressions import Expression
from ._idle import Clocks, is_idle
from ._linearity import used_nonlinearly
from ._partners import bounds
from ._reader import Reading
from ._signs import never_negative, under_roots
from ._sums import CONSTANT, Case, Certainty
from ._weights import copies_of_weights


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
        linear: Whether the updates are linear in it, and no other state depends on it.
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
    linear: bool = False


def find_roles(update: Reading, starts: Mapping[str, float | None]) -> dict[str, Role]:
    """The role of each array in `starts`, which has the constant that it starts as, or None.

    `update` is of a function from the gradients, the state and the parameters to the updates and the new state.
    """
    old = trees.by_name(update.inputs[1])
    after = dict(zip(old, jax.tree.leaves(update.outputs[1]), strict=True))
    places = {old[place]: place for place in starts}
    new = {state: after[place] for state, place in places.items()}
    facts = _Facts(update, new, {state: starts[place] for state, place in places.items()})
    entangled = used_nonlinearly(update.steps).union(*(x.sources - {old[place]} for place, x in after.items()))
    roles = {state: facts.role(state, is_linear=state not in entangled) for state in places}

    if idle := [state for state, role in roles.items() if role.idle]:
        types = dict(zip(old, jax.tree.leaves(update.shapes[1])))
        clocks = Clocks({place: (x, after[place]) for place, x in old.items() if _is_count(x, types[place])})
        roles |= {state: roles[state]._replace(clock=clocks.of(state, new[state])) for state in idle}

    statistics = collections.defaultdict(list)
    for state in filter(facts.positive.__contains__, places):
        statistics[roles[state].gradients].append(state)
    for state, role in roles.items():
        if role.signed and starts[places[state]] == 0:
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
        self.paths = {x: path for path, x in trees.by_name(update.inputs[0]).items()}
        self.positive = never_negative(successors, starts)
        self.rooted, self.fragile = under_roots(update.steps, successors.keys(), self.positive)

        updates = jax.tree.leaves(update.outputs[0])
        self.reaches: dict[Expression, set[Expression]] = {state: set() for state in successors}
        by_sources = {x.sources: x for x in updates}  # Under `flatten` they are many, and all alike.
        for sources, x in by_sources.items():
            for state in sources & successors.keys():
                self.reaches[state].add(x)
        direct = [state for state in successors if self.reaches[state]]
        self.used = {*direct, *(source for state in direct for source in successors[state].sources)}

        self.weights = {x for x in jax.tree.leaves(update.inputs[2]) if isinstance(x, Expression)}
        copies = {state for state, start in starts.items() if start is None}
        self.copies = copies_of_weights(update.steps, updates, successors, self.paths.keys(), self.weights, copies)
        self.maxima = {state for state in self.positive if _is_running_maximum(state, successors[state])}
        self.feeders = {source for state in self.maxima for source in successors[state].sources} & self.positive

    def role(self, state: Expression, *, is_linear: bool) -> Role:
        new = self.successors[state]
        idle = [case for case in new.cases if is_idle(state, case)]
        active = [case for case in new.cases if not is_idle(state, case)]
        is_plain = all(case.factor(state).certainty == Certainty.FIXED for case in new.cases)
        is_partly_idle = any(not choice.is_scalar for case in idle for choice, _ in case.when)
        return Role(
            exact=self._why_exact(state, active),
            signed=state not in self.positive,
            forgets=all(_forgets(state, case) for case in active),
            decay=max((case.factor(state).value for case in active), default=None) if is_plain else None,
            peak="maximum" if state in self.maxima else "feeds_maximum" if state in self.feeders else "",
            idle="part" if is_partly_idle else "whole" if idle else "",
            gradients=tuple(sorted(self.paths[source] for source in new.sources if source in self.paths)),
            linear=is_linear and not is_partly_idle,
        )

    def _why_exact(self, state: Expression, active: Sequence[Case]) -> str:
        new = self.successors[state]
        shapes_steps = state in self.used and not self.paths.keys().isdisjoint(new.sources)
        if state in self.copies or not (shapes_steps or self.weights.isdisjoint(new.sources)):
            return "weights"
        if state in self.fragile:
            return "difference"
        if state not in self.used or state not in new.sources or not self._is_fed(state):
            return "unclear"
        if state in self.positive:
            return "" if state in self.rooted else "unclear"
        decays = any(state in case.terms for case in active) and all(_forgets(state, case) for case in active)
        is_wiped = not all(case.terms for case in active)  # as an accumulator is, which is there to be exact
        return "" if decays and not is_wiped and not _holds_products(new) else "unclear"

    def _is_fed(self, state: Expression) -> bool:
        """Whether gradients reach it, if only by way of other state. What nothing feeds has yet to show its sign."""
        seen, waiting = set(), [state]
        while waiting and (source := waiting.pop()) not in self.paths:
            if source not in seen and source in self.successors:
                waiting += self.successors[source].sources
            seen.add(source)
        return source in self.paths


def _is_count(x: Any, aval: ShapedArray) -> bool:
    return isinstance(x, Expression) and aval.shape == () and jax.dtypes.issubdtype(aval.dtype, np.integer)


def _forgets(state: Expression, case: Case) -> bool:
    gain = case.factor(state)
    is_linear = all(term in (state, CONSTANT) or state not in term.sources for term in case.terms)
    return is_linear and (not gain.known or 0 <= gain.value < 1)


def _is_running_maximum(state: Expression, new: Expression) -> bool:
    """Whether it stays as it was unless it is exceeded, by `maximum` or by a comparison."""
    maxima = (term for case in new.cases for term in case.terms if term is not CONSTANT and term.op == "max")
    choices = (choice for case in new.cases if is_idle(state, case) for choice, _ in case.when)
    is_compared = any(state in choice.sources for choice in choices)
    return is_compared or any(is_idle(state, case) for term in maxima for arg in term.args for case in arg.cases)


def _holds_products(new: Expression) -> bool:
    """Whether it averages a matrix times itself, as Shampoo does. Rounding would swamp the small eigenvalues."""
    terms = (_unmoved(term) for case in new.cases for term in case.terms if term is not CONSTANT)
    return any(term.op == "dot_general" and len(set(map(_unmoved, term.args))) == 1 for term in terms)


def _unmoved(x: Expression) -> Expression:
    while x.op in ("transpose", "scale"):
        x = x.args[-1]
    return x
