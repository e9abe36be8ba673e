"""A jaxpr as one flat list of nodes, with its calls inlined."""

import functools
from collections.abc import Callable, Container, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend import core

from ._inline import Inliner
from ._node import Node

_COLLECTIVES = {"all_gather_invariant", "ppermute", "psum_invariant"}  # The others take `axis_index_groups`.


class Graph:
    """A traced function. Graphs that differ only in their `numbers` are equal, so they share one compilation.

    Attributes:
        avals: The type of each value.
        nodes: The equations, in order.
        literals: The values that are scalar constants.
        hyperparameters: The literals that may differ in an equal graph, and their positions in `numbers`. They are the
            floats other than 0, 1 and infinity that the function has outside any `jit`.
        numbers: What those hold, each once.
        differentiable: Whether the nodes also have the function's derivative. If not, they may be simpler.
        producers: For each value that a node gives, that node's position.
        inputs: The function's arguments.
        captured: The arrays that the function closed over. They are inputs too, and no part of the graph's identity.
        outputs: The function's results.
    """

    def __init__(self, jaxpr: core.ClosedJaxpr, differentiable: bool = False, *, joins: bool = True) -> None:
        """`joins` takes in the fused functions that it calls. Their markers mean nothing outside `fuse`."""
        self.differentiable = differentiable
        self.avals: list[Any] = []
        self.nodes: list[Node] = []
        self.literals: dict[int, Any] = {}
        self.hyperparameters: dict[int, int] = {}
        self.numbers: list[np.generic] = []
        self.producers: dict[int, int] = {}
        self.captured: dict[int, Any] = {}
        self._words: dict[int, int] = {}
        self._positions: dict[tuple[np.dtype, float], int] = {}
        self.inputs = tuple(self.new_value(aval) for aval in jaxpr.in_avals)
        self.outputs = Inliner(self, joins).call(jaxpr, self.inputs, in_jit=False)

    def producer(self, value: int) -> Node | None:
        return self.nodes[self.producers[value]] if value in self.producers else None

    def is_scalar(self, value: int) -> bool:
        return all(size == 1 for size in getattr(self.avals[value], "shape", ()))

    def fill(self, value: int, *, fixed: bool = False) -> Any:
        """The constant that every element of `value` equals, or None if the trace does not show one.

        A `fixed` one is the same in every equal graph.
        """
        while (node := self.producer(value)) and node.name in ("broadcast_in_dim", "convert_element_type", "pvary"):
            value = node.inputs[0]
        if node and node.name == "mul" and None not in (factors := [self.fill(x, fixed=fixed) for x in node.inputs]):
            return factors[0] * factors[1]
        return None if fixed and value in self.hyperparameters else self.literals.get(value)

    def needed(
        self,
        wanted: Iterable[int],
        given: Container[int],
        nodes: Iterable[int] = (),
        inputs: Callable[[Node], Iterable[int]] = lambda node: node.inputs,
    ) -> list[int]:
        """The sorted positions of `nodes`, and of those that lead from `given` values to them and to `wanted`."""

        def producers(values: Iterable[int]) -> list[int]:
            return [self.producers[value] for value in values if value in self.producers and value not in given]

        found, pending = set(), [*nodes, *producers(wanted)]
        while pending:
            if (position := pending.pop()) not in found:
                found.add(position)
                pending += producers(inputs(self.nodes[position]))
        return sorted(found)

    def read_by(self, positions: Iterable[int]) -> set[int]:
        """The inputs of the nodes at `positions`."""
        return {value for position in positions for value in self.nodes[position].inputs}

    def descendants(self, values: Iterable[int]) -> set[int]:
        """`values`, and all that depend on them."""
        found = set(values)
        for node in self.nodes:
            if not found.isdisjoint(node.inputs):
                found.update(node.outputs)
        return found

    @property
    def communicates(self) -> bool:
        """Whether it combines values from the members of a named axis, as `pmean` does."""
        return any(_communicates(node.primitive, node.params) for node in self.nodes)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Graph) and self._identity == other._identity)

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        nodes = tuple((node.primitive, *map(self._comparable, node.params.items()), node.inputs) for node in self.nodes)
        literals = tuple(
            (value, self.hyperparameters.get(value, np.asarray(x).tobytes())) for value, x in self.literals.items()
        )
        return nodes, literals, tuple(self.avals), self.outputs

    def _comparable(self, param: object) -> Any:
        """A node's parameter, with the jaxprs of branches and loops in a form that a second trace would equal."""
        if type(param) is tuple:
            return tuple(map(self._comparable, param))
        if isinstance(param, core.ClosedJaxpr) and not param.jaxpr.constvars:
            graph = Graph(param, self.differentiable)
            return param if graph.captured else (graph, *graph.numbers)
        return param

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._identity)

    def new_value(self, aval: ShapedArray) -> int:
        self.avals.append(aval)
        return len(self.avals) - 1

    def new_literal(self, literal: Any, aval: Any, in_jit: bool) -> int:
        value, dtype, is_scalar = self.new_value(aval), aval.dtype, not aval.shape
        if is_scalar and dtype == np.uint32:  # Equal salts are one operand, and give one dither.
            value = self._words.setdefault(int(literal), value)
        elif is_scalar and not in_jit and jnp.issubdtype(dtype, np.floating):
            number: Any = np.asarray(literal).astype(dtype)[()]
            if np.isfinite(number) and abs(number) not in (0, 1):
                self.hyperparameters[value] = self._positions.setdefault((dtype, float(number)), len(self.numbers))
                if self.hyperparameters[value] == len(self.numbers):
                    self.numbers.append(number)
        self.literals[value] = literal
        return value

    def new_node(self, node: Node, avals: Iterable[ShapedArray]) -> tuple[int, ...]:
        """Adds `node` with outputs of these types, and returns them."""
        node = node._replace(outputs=tuple(map(self.new_value, avals)))
        self.producers.update(dict.fromkeys(node.outputs, len(self.nodes)))
        self.nodes.append(node)
        return node.outputs


def _communicates(primitive: core.Primitive, params: dict[str, Any]) -> bool:
    inner = (eqn for jaxpr in core.jaxprs_in_params(params) for eqn in jaxpr.eqns)
    return (
        "axis_index_groups" in params
        or primitive.name in _COLLECTIVES
        or any(_communicates(eqn.primitive, eqn.params) for eqn in inner)
    )
