"""Values in a normal form, each with what is certain about it: its sum, its sources and its sign."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence, Set

from . import _sums
from ._sums import ALWAYS, CONSTANT, ONE, Case, Certainty, Conditions, Factor

# Beyond these a value is a term of its own, and whatever is inside it stays exact.
_MOST_CASES, _MOST_TERMS, _MOST_NUMBERS = 64, 16, 4

_NEVER_NEGATIVE = {"abs", "square", "sqrt", "rsqrt", "exp", "exp2", "logistic"}
MOVES = {"broadcast_in_dim", "transpose", "slice", "split", "concatenate", "pad", "rev"}
_KEEP_SIGN = {"add", "mul", "min", "reciprocal", "power", "cbrt", "tanh", "log1p", "dot_general", *MOVES}
_KEEP_SIGN |= {"reduce_sum", "reduce_max", "reduce_min", "cumsum", "psum", "psum_invariant", "pmax"}


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Expression:
    """One value. Equal computations are the same object.

    Attributes:
        op: What makes it from `args`.
        is_scalar: Whether all its elements are equal.
        is_number: Whether it is a constant in each of its cases, as a scalar or a mask is.
        cases: It as a sum of other expressions, which are themselves no sums.
        sources: The input arrays that it depends on. What passes through a scalar, such as a norm, is not followed.
        premises: Arrays of state such that it is non-negative if they all are. None if it may be negative regardless.
    """

    op: str
    args: tuple["Expression", ...]
    is_scalar: bool
    is_number: bool = False
    cases: Sequence[Case] = ()
    sources: frozenset["Expression"] = frozenset()
    premises: frozenset["Expression"] | None = None

    @property
    def value(self) -> float | None:
        """The number that it always is, if the trace shows one."""
        is_fixed = self.is_number and len(self.cases) == 1 and self.cases[0].factor().known
        return self.cases[0].factor().value if is_fixed else None

    def is_non_negative(self, assumed: Set["Expression"]) -> bool:
        return self.premises is not None and self.premises <= assumed


class Algebra:
    """Makes expressions, each once."""

    def __init__(self) -> None:
        self.made: dict[Hashable, Expression] = {}

    def array(self, is_state: bool) -> Expression:
        """An input. Only of state can the sign be proven, by induction over the steps."""
        x = Expression("input", (), False)
        x.cases, x.sources = [Case(ALWAYS, {x: ONE})], frozenset({x})
        x.premises = x.sources if is_state else None
        return x

    def scalar(self, is_boolean: bool) -> Expression:
        """An input that is a count, a hyperparameter or a flag."""
        return self.test("input", (), object(), True) if is_boolean else self.opaque("input", (), object(), True)

    def number(self, value: float) -> Expression:
        return self._make("number", (), value, True, [_sums.constant(Factor(value))])

    def opaque(
        self, op: str, args: Sequence[Expression], detail: Hashable = None, is_scalar: bool = False
    ) -> Expression:
        """A function that is no sum. `detail` tells it from others of the same name."""
        if not is_scalar:
            return self._make(op, args, detail, False, None)
        if all(arg.is_scalar for arg in args) and op not in _NEVER_NEGATIVE:
            factor = _sums.unknown_like(*(case.factor() for arg in args for case in arg.cases))
        else:
            factor = _sums.ANY if _premises(op, args) is None else _sums.POSITIVE
        return self._make(op, args, detail, True, [_sums.constant(factor)])

    def test(self, op: str, args: Sequence[Expression], detail: Hashable, is_scalar: bool) -> Expression:
        """A boolean, which is 0 or 1."""
        x = self._make(op, args, detail, is_scalar, [])
        x.cases = [_sums.constant(Factor(way, Certainty.SWITCHED), frozenset({(x, way)})) for way in (0, 1)]
        return x

    def add(self, x: Expression, y: Expression) -> Expression:
        return self._make("add", (x, y), None, x.is_scalar and y.is_scalar, _sums.add(x.cases, y.cases))

    def negate(self, x: Expression) -> Expression:
        return self.multiply(self.number(-1.0), x)

    def multiply(self, x: Expression, y: Expression) -> Expression:
        if x is y and not x.is_number:
            return self.opaque("square", [x])
        if y.is_number and not x.is_number:
            x, y = y, x
        if x.is_number:
            return self._make("scale", (x, y), None, x.is_scalar and y.is_scalar, _sums.scale(x.cases, y.cases))
        for product, other in ((x, y), (y, x)):
            # Numbers move outward and equal factors come together, so that `(c * g) * g` is seen to be a square.
            if product.op == "scale":
                return self.multiply(product.args[0], self.multiply(product.args[1], other))
            if product.op == "mul" and other in product.args:
                rest = product.args[1] if product.args[0] is other else product.args[0]
                return self.opaque("mul", [rest, self.opaque("square", [other])])
        return self.opaque("mul", [x, y])

    def power(self, x: Expression, exponent: float) -> Expression:
        if exponent == 1:
            return x
        if exponent == -1 and x.is_number:
            return self._make("reciprocal", (x,), None, x.is_scalar, list(map(_sums.reciprocal, x.cases)))
        if exponent % 2 == 0 and exponent > 0:
            root = self.power(x, exponent / 2)
            return self.opaque("square", [root], None, x.is_scalar)
        if exponent % 1 == 0 and exponent > 0:
            return self.multiply(x, self.power(x, exponent - 1))
        if exponent % 1 == 0 and exponent < -1:
            return self.power(self.power(x, -exponent), -1)
        return self.opaque({0.5: "sqrt", -1: "reciprocal"}.get(exponent, "power"), [x], exponent, x.is_scalar)

    def select(self, which: Expression, options: Sequence[Expression]) -> Expression:
        ways = ways_of(which, options)
        if len({option for _, option in ways}) == 1:
            return next(option for _, option in ways)
        return self._choose("select", (which, *options), ways)

    def extreme(self, op: str, x: Expression, y: Expression) -> Expression:
        """`max` or `min`. A schedule that is clipped to a limit stays there, so each limit is a case."""
        if not (x.is_scalar and y.is_scalar):
            return self.opaque(op, [x, y])
        if x.value is not None and y.value is not None:
            return self.number(max(x.value, y.value) if op == "max" else min(x.value, y.value))
        options = [x, y]
        if op == "max" and (x.premises is None) != (y.premises is None):
            options = [self.opaque("abs", [z], None, True) if z.premises is None else z for z in options]
        which = self.test("exceeds", (x, y), op, True)
        return self._choose(op, (which, *options), [(case.when, z) for case, z in zip(which.cases, options)])

    def _choose(self, op: str, args: Sequence[Expression], ways: Iterable[tuple[Conditions, Expression]]) -> Expression:
        cases = [case for when, option in ways for case in _sums.given(when, option.cases)]
        if all(option.is_number for option in args[1:]):
            cases = list(map(_sums.switched, cases))
        return self._make(op, args, None, all(arg.is_scalar for arg in args), cases)

    def _make(
        self, op: str, args: Sequence[Expression], detail: Hashable, is_scalar: bool, cases: Sequence[Case] | None
    ) -> Expression:
        key = (op, detail, *args)
        if key in self.made:
            return self.made[key]
        x = self.made[key] = Expression(op, tuple(args), is_scalar)
        if not is_scalar:
            x.sources = _union([arg.sources for arg in args])
        x.is_number = cases is not None and all(term is CONSTANT for case in cases for term in case.terms)
        if cases is not None and x.is_number and len(cases) > _MOST_NUMBERS:
            cases = _sums.condensed(cases, x)
        if cases is None or len(cases) > _MOST_CASES or any(len(case.terms) > _MOST_TERMS for case in cases):
            x.cases, x.premises = [Case(ALWAYS, {x: ONE})], _premises(op, args)
        else:
            x.cases, x.premises = cases, _premises_of_sum(cases)
        return x


def ways_of(which: Expression, options: Sequence[Expression]) -> list[tuple[Conditions, Expression]]:
    """When `which` picks each option."""
    picks = [case.factor() for case in which.cases]
    if which.is_number and all(pick.known and pick.value in range(len(options)) for pick in picks):
        return [(case.when, options[int(pick.value)]) for case, pick in zip(which.cases, picks)]
    return [(frozenset({(which, way)}), option) for way, option in enumerate(options)]


def _premises(op: str, args: Sequence[Expression]) -> frozenset[Expression] | None:
    if op in _NEVER_NEGATIVE:
        return frozenset()
    found = [arg.premises for arg in (args[1:] if op == "select" else args)]
    proven = [premises for premises in found if premises is not None]
    if op == "max":
        return min(proven, key=len, default=None)
    return _union(proven) if len(proven) == len(found) and op in ("select", "scale", *_KEEP_SIGN) else None


def _premises_of_sum(cases: Sequence[Case]) -> frozenset[Expression] | None:
    terms = [item for case in cases for item in case.terms.items()]
    if not all(factor.value >= 0 and (term is CONSTANT or term.premises is not None) for term, factor in terms):
        return None
    return _union([term.premises for term, _ in terms if term is not CONSTANT])


def _union(sets: Sequence[frozenset[Expression]]) -> frozenset[Expression]:
    largest = max(sets, key=len, default=frozenset())
    return largest if all(other is largest or other <= largest for other in sets) else largest.union(*sets)
