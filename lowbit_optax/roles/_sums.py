"""A value as a weighted sum of terms, one for each way that its branches can go.

However an average is spelled, it comes out as the same sum.
"""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

# An unknown number, such as a rate or a decay, stands in at this value. It gives sums like `1 - b` their sign.
_TYPICAL = 1 / 16


class Certainty(enum.IntEnum):
    FIXED = 0
    SWITCHED = 1  # known in each case, but it differs between them
    UNKNOWN = 2


class Factor(NamedTuple):
    """A number. If it is unknown, `value` is a typical one, or NaN if even its sign is unknown."""

    value: float
    certainty: Certainty = Certainty.FIXED

    @property
    def known(self) -> bool:
        return self.certainty != Certainty.UNKNOWN

    def equals(self, value: float) -> bool:
        return self.known and self.value == value

    def plus(self, other: "Factor") -> "Factor":
        total = self.value + other.value
        if abs(total) < 1e38:  # Rounded as the update will round it, a schedule's `0.1 * 1 + 0.9` is exactly 1.
            total = float(np.float32(total))
        return Factor(total, max(self.certainty, other.certainty))

    def times(self, other: "Factor") -> "Factor":
        return Factor(self.value * other.value, max(self.certainty, other.certainty))


ZERO, ONE = Factor(0.0), Factor(1.0)
POSITIVE, ANY = Factor(_TYPICAL, Certainty.UNKNOWN), Factor(float("nan"), Certainty.UNKNOWN)
CONSTANT = None  # the term that is 1 everywhere

Conditions = frozenset[tuple[Any, int]]
ALWAYS: Conditions = frozenset()


class Case(NamedTuple):
    """What a value is `when` each of some choices goes a given way. A term that is absent has the factor 0."""

    when: Conditions
    terms: dict[Any, Factor]

    def factor(self, term: Any = CONSTANT) -> Factor:
        return self.terms.get(term, ZERO)


def constant(factor: Factor, when: Conditions = ALWAYS) -> Case:
    return Case(when, {} if factor.equals(0) else {CONSTANT: factor})


def agree(first: Conditions, second: Conditions) -> bool:
    """Whether both can hold at once."""
    both = first | second
    return len(dict(both)) == len(both)


def given(when: Conditions, cases: Iterable[Case]) -> list[Case]:
    """The cases that can occur under `when`, narrowed to it."""
    return [Case(when | case.when, case.terms) for case in cases if agree(when, case.when)]


def add(first: Sequence[Case], second: Sequence[Case]) -> list[Case]:
    def terms(x: Case, y: Case) -> dict[Any, Factor]:
        return x.terms | {term: x.factor(term).plus(factor) for term, factor in y.terms.items()}

    return _combine(terms, first, second)


def scale(numbers: Sequence[Case], cases: Sequence[Case]) -> list[Case]:
    def terms(number: Case, case: Case) -> dict[Any, Factor]:
        return {term: factor.times(number.factor()) for term, factor in case.terms.items()} if number.terms else {}

    return _combine(terms, numbers, cases)


def reciprocal(number: Case) -> Case:
    factor = number.factor()
    if factor.known and factor.value:
        return constant(Factor(1 / factor.value, factor.certainty), number.when)
    return constant(Factor(-_TYPICAL, Certainty.UNKNOWN) if factor.value < 0 else unknown_like(factor), number.when)


def unknown_like(*factors: Factor) -> Factor:
    """A function of numbers. What comes of counts and hyperparameters alone is taken to be positive."""
    return POSITIVE if all(factor.value == factor.value for factor in factors) else ANY


def switched(number: Case) -> Case:
    return constant(number.factor().times(Factor(1.0, Certainty.SWITCHED)), number.when)


def condensed(numbers: Sequence[Case], choice: Any) -> list[Case]:
    """The many cases of a schedule as at most three. Only 0 and 1 can switch a term off."""
    factors = [number.factor() for number in numbers]
    ends = [Factor(end, Certainty.SWITCHED) for end in (0.0, 1.0) if any(factor.equals(end) for factor in factors)]
    is_negative, is_positive = any(x.value < 0 for x in factors), any(x.value > 0 for x in factors)
    rest = ANY if is_negative and is_positive else unknown_like(*factors).times(Factor(-1.0 if is_negative else 1.0))
    return [constant(factor, frozenset({(choice, way)})) for way, factor in enumerate([*ends, rest])]


def _combine(terms: Callable[[Case, Case], Any], first: Sequence[Case], second: Sequence[Case]) -> list[Case]:
    pairs = [(x, y) for x in first for y in second if agree(x.when, y.when)]
    return [Case(x.when | y.when, {t: f for t, f in terms(x, y).items() if not f.equals(0)}) for x, y in pairs]
