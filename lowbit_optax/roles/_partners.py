"""Whether a signed average may be stored divided by the root of a non-negative one.

That loses the average wherever the other is zero, and loses its neighbours wherever the quotient is large. Neither
happens if, at every step, the one takes in the square of just what the other takes in, and forgets it no faster.
"""

from ._expressions import Expression
from ._sums import CONSTANT, Case, given

_POWERS = {"square": 2.0, "sqrt": 0.5, "abs": 1.0, "max": 1.0, "min": 1.0}


def bounds(statistic: Expression, new_statistic: Expression, average: Expression, new_average: Expression) -> bool:
    """Whether the average stays within some multiple of the statistic's root."""

    def takes_in(case: Case, feed: set[Expression], power: float) -> bool:
        """Whether `case` grows as `power` of the sum of `feed`, or of its distance from the average."""
        if power == 1 and case.terms.keys() - {average, CONSTANT} == feed:
            return True
        return any(
            all(takes_in(inner, feed, power / _POWERS[term.op]) for inner in given(case.when, arg.cases))
            for term in case.terms
            if term is not CONSTANT and term.op in _POWERS and (term.op != "min" or _is_capped(term))
            for arg in term.args
        )

    def keeps_up(own: Case, other: Case) -> bool:
        kept, gain = own.factor(average), other.factor(statistic)
        is_hidden = any(term not in (statistic, CONSTANT) and statistic in term.sources for term in other.terms)
        if not is_hidden and gain.known and (kept.value**2 > gain.value if kept.known else gain.value == 0):
            return False
        feed = own.terms.keys() - {average}
        return not feed or takes_in(other, feed, 2)

    return all(keeps_up(own, other) for own in new_average.cases for other in given(own.when, new_statistic.cases))


def _is_capped(least: Expression) -> bool:
    return any(arg.is_scalar for arg in least.args)
