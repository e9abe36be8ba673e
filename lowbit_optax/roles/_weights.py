"""Finds the state that holds the weights. Rounding it would move them by far more than a step does."""

import collections
from collections.abc import Collection, Mapping, Sequence, Set

from ._expressions import Expression
from ._sums import CONSTANT, Case

_SUMS = {"add", "scale", "select"}


def copies_of_weights(
    steps: Sequence[Expression],
    updates: Sequence[Expression],
    successors: Mapping[Expression, Expression],
    gradients: Collection[Expression],
    params: Set[Expression],
    copies: Set[Expression],
) -> set[Expression]:
    """`copies`, which start as the weights, and the state that comes to hold them. Weight decay does not count."""
    # Wherever a sum is put to use, and is not just a part of a longer one.
    uses = collections.defaultdict(list)
    for x in {*updates, *(arg for step in steps if step.op not in _SUMS for arg in step.args)}:
        for case in x.cases:
            for state in case.terms.keys() & successors.keys():
                uses[state].append(case)

    weights = {*params, *copies}

    def is_copy(state: Expression, case: Case) -> bool:
        feed = [term for term in case.terms if term not in (state, CONSTANT)]
        held = [term for term in feed if not weights.isdisjoint(term.sources)]
        if not held:
            return False
        if successors[state].sources - {state} <= weights:
            return True
        gain, plain = case.factor(state), [case.factor(term) for term in held if term in weights]
        if gain.known and 0 < gain.value < 1 and any(x.known and abs(x.value) >= (1 - gain.value) / 2 for x in plain):
            return True
        pushes = [case.factor(term).value for term in feed if term in gradients]
        if plain and all(any(0 < x.value / push <= 1 for push in pushes if push) for x in plain):
            return False  # A small share of the weights, added to the gradient, is a penalty.
        sign = plain[0].value if plain else float("nan")
        return any(_cancels(use, state, sign, weights) for use in uses[state])

    while found := {x for x in successors.keys() - weights if any(is_copy(x, case) for case in successors[x].cases)}:
        weights |= found
    return weights - params


def _cancels(use: Case, state: Expression, sign: float, weights: Set[Expression]) -> bool:
    """Whether the weights are taken away from the state, which holds them with `sign`, or NaN if that is unknown."""
    held = sign * use.factor(state).value
    return any(not held * factor.value > 0 for term, factor in use.terms.items() if term in weights)
