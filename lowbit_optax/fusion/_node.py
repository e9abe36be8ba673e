"""One operation of a graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core, source_info_util

# Below this many elements, a launch costs about as much as the work in it.
SMALL = 2**18


class Node(NamedTuple):
    """One equation. Its inputs and outputs are numbers of values in the graph."""

    primitive: core.Primitive
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    context: Any
    effectful: bool
    source: source_info_util.SourceInfo

    @classmethod
    def of(cls, eqn: core.JaxprEqn, inputs: Sequence[int]) -> "Node":
        """It has no outputs until a graph takes it."""
        return cls(eqn.primitive, eqn.params, tuple(inputs), (), eqn.ctx, bool(eqn.effects), eqn.source_info)

    @property
    def name(self) -> str:
        return self.primitive.name

    def beside(self, primitive: core.Primitive, inputs: Sequence[int], **params: Any) -> "Node":
        """Another operation, from the same line of source."""
        return self._replace(primitive=primitive, params=params, inputs=tuple(inputs), effectful=False)

    def bind(self, args: Sequence[Any]) -> Sequence[jax.Array]:
        names = source_info_util.current_name_stack() + self.source.name_stack  # so that a profile can name the line
        with self.context.manager, source_info_util.user_context(self.source.traceback, name_stack=names):
            result = self.primitive.bind(*args, **self.primitive.get_bind_params(self.params))
        return result if self.primitive.multiple_results else [result]


def holds_loop(primitive: core.Primitive, params: dict[str, Any]) -> bool:
    """Whether an operation is a `scan`, or has one inside."""
    inner = (eqn for jaxpr in core.jaxprs_in_params(params) for eqn in jaxpr.eqns)
    return primitive.name == "scan" or any(holds_loop(eqn.primitive, eqn.params) for eqn in inner)
