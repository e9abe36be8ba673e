"""Which arrays an update does more to than scale, move and add."""

from collections.abc import Iterable

from ._expressions import MOVES, Expression

_LINEAR = {"add", "scale", "select", *MOVES}
_PRODUCTS = {"mul", "dot_general"}


def used_nonlinearly(steps: Iterable[Expression]) -> set[Expression]:
    """The inputs that go into a root, a norm, a comparison, a product with themselves, or anything unknown."""
    found: set[frozenset[Expression]] = set()
    for x in steps:
        if x.op in _PRODUCTS:
            found.add(x.args[0].sources & x.args[1].sources)
        elif x.op not in _LINEAR:
            found.update(arg.sources for arg in x.args)
    return set().union(*found)
