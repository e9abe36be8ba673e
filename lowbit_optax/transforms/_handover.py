"""Lets whoever sees the end of a chain take over the rounding from the transformations in it."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax

from ..trees import PyTree

if TYPE_CHECKING:
    from ._rounding import Rounding

KEY = "handover"
_open: contextvars.ContextVar["Handover | None"] = contextvars.ContextVar("handover", default=None)


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class Handover:
    """Tells a transformation to leave its updates unrounded, and to note here how it would have rounded them.

    It travels among the state's residuals. So it gets through any `cond` or `jit`, and none reuses a trace without it.

    Attributes:
        shapes: By path, the weights whose residuals can be taken over too, or None for all.
        requests: Each transformation's rounding and the paths that it applies to, in the order of the chain.
    """

    shapes: dict[str, tuple[int, ...]] | None = None
    requests: list[tuple["Rounding", list[str]]] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def offered_to(self, state: PyTree) -> Iterator[Any]:
        """`state` with this in each of our parts of it."""
        token = _open.set(self)
        try:
            yield map_residuals(with_open_handover, state)
        finally:
            _open.reset(token)

    def knows(self, path: str, weight: jax.Array) -> bool:
        """False inside a wrapper that rearranges the weights, as `optax.flatten` does."""
        return self.shapes is None or self.shapes.get(path) == weight.shape


def with_open_handover(residuals: dict[str, PyTree]) -> dict[str, PyTree]:
    """A wrapper that resets its optimizer calls `init` within an update, and needs the same tree from both."""
    handover = _open.get()
    return residuals if handover is None else residuals | {KEY: handover}


def without_handover(residuals: dict[str, PyTree]) -> dict[str, PyTree]:
    return {key: group for key, group in residuals.items() if key != KEY}


def is_ours(node: object) -> bool:
    return getattr(node, "_fields", ())[:1] == ("dither_step",) and hasattr(node, "residuals")


def our_parts(state: PyTree) -> list[Any]:
    """The states of our transformations, wherever they sit in `state`."""
    return list(filter(is_ours, jax.tree.leaves(state, is_leaf=is_ours)))


def map_residuals(function: Callable[[dict[str, Any]], dict[str, Any]], state: PyTree) -> PyTree:
    def mapped(node: PyTree) -> Any:
        return node._replace(residuals=function(node.residuals)) if is_ours(node) else node

    return jax.tree.map(mapped, state, is_leaf=is_ours)
