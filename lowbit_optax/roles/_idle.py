"""Updates that leave a moment as it was, and the rule's own count of the others."""

from collections.abc import Mapping, Sequence

from . import _sums
from ._expressions import Expression, ways_of
from ._sums import ALWAYS, ONE, Case

_SATURATED = 2**31 - 1  # where `optax.safe_increment` stops


def is_idle(state: Expression, case: Case) -> bool:
    return case.terms.keys() == {state} and case.factor(state).equals(1)


class Clocks:
    """The integer scalars of a state, by path, and how an update changes each."""

    def __init__(self, counts: Mapping[str, tuple[Expression, Expression]]) -> None:
        self._counts = {place: (old, _in_terms_of(old, new)) for place, (old, new) in counts.items()}

    def of(self, state: Expression, new: Expression) -> str | None:
        """The one that goes up by 1 in just those updates that change `state`."""

        def keeps_time(count: Expression, own: Case, case: Case) -> bool:
            if is_idle(state, own):
                return is_idle(count, case)
            return (case.factor(count).equals(1) and case.factor().equals(1)) or case.factor().value >= _SATURATED

        for place, (count, cases) in self._counts.items():
            if all(keeps_time(count, own, case) for own in new.cases for case in _sums.given(own.when, cases)):
                return place
        return None


def _in_terms_of(count: Expression, x: Expression) -> Sequence[Case]:
    """`x` as a sum in which `count` is a term, and not just an unknown number."""
    if x is count:
        return [Case(ALWAYS, {count: ONE})]
    if all(case.factor().known for case in x.cases):
        return x.cases
    if x.op == "add":
        return _sums.add(*(_in_terms_of(count, arg) for arg in x.args))
    if x.op == "select":
        ways = ways_of(x.args[0], x.args[1:])
        return [case for when, option in ways for case in _sums.given(when, _in_terms_of(count, option))]
    for switch, other in (x.args, x.args[::-1]) if x.op == "scale" else ():
        if all(case.factor().known for case in switch.cases):
            return _sums.scale(switch.cases, _in_terms_of(count, other))
    return x.cases
