"""A jaxpr as one flat list of nodes, with its calls inlined."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend import core, source_info_util

from ..blocks import ELEMENTWISE

# Running both sides of a branch made of these costs less than the arrays that the branch would need in memory.
_CHEAP = {*ELEMENTWISE, "broadcast_in_dim", "convert_element_type", "integer_pow", "square", "sign", "pow", "pvary"}
_COLLECTIVES = {"all_gather_invariant", "ppermute", "psum_invariant"}  # The others take `axis_index_groups`.


class Node(NamedTuple):
    """One equation. Its inputs and outputs are numbers of values in the graph."""

    primitive: core.Primitive
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    context: Any
    effectful: bool = False
    source: source_info_util.SourceInfo | None = None

    @property
    def name(self) -> str:
        return self.primitive.name

    def bind(self, args: Sequence[Any]) -> Sequence[jax.Array]:
        source = self.source or source_info_util.new_source_info()  # so that a profile can name the user's line
        names = source_info_util.current_name_stack() + source.name_stack
        with self.context.manager, source_info_util.user_context(source.traceback, name_stack=names):
            result = self.primitive.bind(*args, **self.primitive.get_bind_params(self.params))
        return result if self.primitive.multiple_results else [result]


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

    def __init__(self, jaxpr: core.ClosedJaxpr, differentiable: bool = False) -> None:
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
        self.inputs = tuple(self._value(aval) for aval in jaxpr.in_avals)
        self.outputs = self._inline(jaxpr, self.inputs, in_jit=False)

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

    def _value(self, aval: ShapedArray) -> int:
        self.avals.append(aval)
        return len(self.avals) - 1

    def _literal(self, atom: Any, in_jit: bool) -> int:
        value, dtype, is_scalar = self._value(atom.aval), atom.aval.dtype, not atom.aval.shape
        if is_scalar and dtype == np.uint32:  # Equal salts are one operand, and give one dither.
            value = self._words.setdefault(int(atom.val), value)
        elif is_scalar and not in_jit and jnp.issubdtype(dtype, np.floating):
            number: Any = np.asarray(atom.val).astype(dtype)[()]
            if np.isfinite(number) and abs(number) not in (0, 1):
                self.hyperparameters[value] = self._positions.setdefault((dtype, float(number)), len(self.numbers))
                if self.hyperparameters[value] == len(self.numbers):
                    self.numbers.append(number)
        self.literals[value] = atom.val
        return value

    def _add(
        self, eqn: core.JaxprEqn, primitive: core.Primitive, params: Any, inputs: Iterable[int], avals: Any
    ) -> Node:
        outputs = tuple(map(self._value, avals))
        node = Node(primitive, params, tuple(inputs), outputs, eqn.ctx, bool(eqn.effects), eqn.source_info)
        self.producers.update(dict.fromkeys(node.outputs, len(self.nodes)))
        self.nodes.append(node)
        return node

    def _inline(self, closed: core.ClosedJaxpr, inputs: Sequence[int], in_jit: bool) -> tuple[int, ...]:
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, array in zip(jaxpr.constvars, closed.consts, strict=True):
            values[var] = self._value(var.aval)
            self.captured[values[var]] = array

        def read(atom: Any) -> int:
            return self._literal(atom, in_jit) if isinstance(atom, core.Literal) else values[atom]

        for eqn in jaxpr.eqns:
            args = [read(atom) for atom in eqn.invars]
            if eqn.primitive.name == "jit":
                results = self._inline(eqn.params["jaxpr"], args, in_jit=True)
            elif eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call") and not self.differentiable:
                results = self._inline(eqn.params["call_jaxpr"], args, in_jit)  # No two traces have equal rules.
            elif eqn.primitive.name == "cond" and len(eqn.params["branches"]) == 2 and _is_cheap(eqn):
                results = self._select(eqn, args, in_jit)
            else:
                results = self._add(eqn, eqn.primitive, eqn.params, args, [var.aval for var in eqn.outvars]).outputs
            values.update(zip(eqn.outvars, results))
        return tuple(map(read, jaxpr.outvars))

    def _select(self, eqn: core.JaxprEqn, args: Sequence[int], in_jit: bool) -> tuple[int, ...]:
        """A two-way `cond` as both of its branches and a choice between their results."""
        params = {"new_dtype": np.dtype(bool), "weak_type": False, "sharding": None}
        aval = self.avals[args[0]].update(dtype=np.dtype(bool), weak_type=False)
        (which,) = self._add(eqn, lax.convert_element_type_p, params, args[:1], [aval]).outputs
        sides = []
        for side, branch in enumerate(eqn.params["branches"]):
            read = {atom for inner in branch.jaxpr.eqns for atom in inner.invars if isinstance(atom, core.Var)}
            operands = [
                self._guard(eqn, which, side, value) if var in read else value
                for var, value in zip(branch.jaxpr.invars, args[1:])
            ]
            sides.append(self._inline(branch, operands, in_jit))
        return tuple(
            self._add(eqn, lax.select_n_p, {}, (which, *pair), [var.aval]).outputs[0]
            for var, pair in zip(eqn.outvars, zip(*sides))
        )

    def _guard(self, eqn: core.JaxprEqn, which: int, side: int, value: int) -> int:
        """`value`, with no derivative unless `side` is taken. Zero times an untaken branch's NaN would be NaN."""
        aval = self.avals[value]
        if not self.differentiable or value in self.literals or not jnp.issubdtype(aval.dtype, np.inexact):
            return value
        (stopped,) = self._add(eqn, lax.stop_gradient_p, {}, [value], [aval]).outputs
        choices = (stopped, value) if side else (value, stopped)
        return self._add(eqn, lax.select_n_p, {}, (which, *choices), [aval]).outputs[0]


def _communicates(primitive: core.Primitive, params: dict[str, Any]) -> bool:
    inner = (eqn for jaxpr in core.jaxprs_in_params(params) for eqn in jaxpr.eqns)
    return (
        "axis_index_groups" in params
        or primitive.name in _COLLECTIVES
        or any(_communicates(eqn.primitive, eqn.params) for eqn in inner)
    )


def _is_cheap(eqn: core.JaxprEqn) -> bool:
    if eqn.effects or eqn.params.get("branches_platforms") or jax.sharding.get_abstract_mesh().manual_axes:
        return False
    if eqn.primitive.name in ("jit", "cond"):
        return all(_is_cheap(inner) for jaxpr in core.jaxprs_in_params(eqn.params) for inner in jaxpr.eqns)
    is_scalar = not any(getattr(atom.aval, "shape", ()) for atom in (*eqn.invars, *eqn.outvars))
    return eqn.primitive.name in _CHEAP or (is_scalar and not any(core.jaxprs_in_params(eqn.params)))
