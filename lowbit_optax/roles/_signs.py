"""Which state can never be negative, and which of it ends under a root or in a denominator."""

from collections.abc import Mapping, Sequence, Set

from ._expressions import Expression
from ._sums import CONSTANT, Case

_ROOTS = {"sqrt", "rsqrt", "cbrt", "log", "pow", "power", "reciprocal"}


def never_negative(
    successors: Mapping[Expression, Expression], starts: Mapping[Expression, float | None]
) -> set[Expression]:
    """The most state that starts non-negative and, if all of it is so before a step, is so after."""
    positive = {state for state, start in starts.items() if start is not None and start >= 0}
    while doubtful := {state for state in positive if not successors[state].is_non_negative(positive)}:
        positive -= doubtful
    return positive


def under_roots(
    steps: Sequence[Expression], states: Set[Expression], positive: Set[Expression]
) -> tuple[set[Expression], set[Expression]]:
    """The sources of roots and denominators that are safe, and of those that rounding could take to zero or below."""

    def is_variance(case: Case) -> bool:
        """Whether it is a statistic, less something non-negative that also comes from the state."""
        stored = [term for term in case.terms if term is not CONSTANT and not states.isdisjoint(term.sources)]
        taken = [term for term in stored if case.factor(term).value < 0 and term.is_non_negative(positive)]
        return bool(taken) and any(term in positive and term not in taken for term in stored)

    safe: set[Expression] = set()
    fragile: set[Expression] = set()
    # Clipping a variance at zero keeps its root real, but no more accurate.
    clipped: dict[Expression, frozenset[Expression]] = {}
    for step in steps:
        inherited = [clipped[arg] for arg in step.args if arg in clipped]
        if step.op in ("max", "abs"):
            inherited += [arg.sources for arg in step.args if any(map(is_variance, arg.cases))]
        if inherited and not step.is_scalar:
            clipped[step] = frozenset().union(*inherited)
        if step.op in _ROOTS:
            x = step.args[0]
            (safe if x.is_non_negative(positive) else fragile).update(x.sources)
            fragile.update(clipped.get(x, ()))
    return safe, fragile
