"""Flattens a jaxpr into a graph: calls give way to their bodies, and cheap branches to a choice between results."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend import core

from ..blocks import ELEMENTWISE, REDUCTIONS, TRANSCENDENTAL
from ._markers import MARKERS, STORING, decode_p, keep_p, move_p, nested_p, stored_port
from ._node import SMALL, Node, holds_loop

if TYPE_CHECKING:
    from ._graph import Graph

_AS_FLOATS = {"reduce_and": lax.reduce_min, "reduce_or": lax.reduce_max}
# Running both sides of a branch made of these costs less than the arrays that the branch would need in memory.
_CHEAP = {*ELEMENTWISE, "broadcast_in_dim", "convert_element_type", "integer_pow", "square", "sign", "pow", "pvary"}
# Beside a kernel so do these, as the branch would also keep `apply_updates` out of it.
_CHEAP_BESIDE_KERNELS = {
    *_CHEAP,
    *REDUCTIONS,
    *(marker.name for marker in MARKERS),
    *TRANSCENDENTAL,
    *_AS_FLOATS,
    *("bitcast_convert_type", "clamp", "copy", "custom_jvp_call", "is_finite", "stop_gradient", "tanh"),
    *("concatenate", "reshape", "squeeze", "stack", nested_p.name),
}


@dataclasses.dataclass
class _Side:
    """A branch that is being inlined. The values below `first` were made outside it."""

    cond: Node
    which: int
    number: int
    first: int
    guarded: dict[int, int] = dataclasses.field(default_factory=dict)


class Inliner:
    """Adds nodes to `graph`. With `joins`, those of the fused functions that the jaxpr calls are among them."""

    def __init__(self, graph: "Graph", joins: bool) -> None:
        self.graph, self.joins = graph, joins
        self._sides: list[_Side] = []

    def call(self, closed: Any, inputs: Sequence[int], in_jit: bool) -> tuple[int, ...]:
        """The results of a jaxpr, open or closed."""
        graph, jaxpr = self.graph, getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, array in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            values[var] = graph.new_value(var.aval)
            graph.captured[values[var]] = array

        def read(atom: Any) -> int:
            return values[atom] if isinstance(atom, core.Var) else graph.new_literal(atom.val, atom.aval, in_jit)

        for eqn in jaxpr.eqns:
            node = Node.of(eqn, [read(atom) for atom in eqn.invars])
            values.update(zip(eqn.outvars, self._take(node, [var.aval for var in eqn.outvars], in_jit)))
        return tuple(map(read, jaxpr.outvars))

    def _take(self, node: Node, avals: Sequence[Any], in_jit: bool) -> Sequence[int]:
        if body := self._body(node):
            return self.call(body, node.inputs, in_jit or node.name == "jit")
        if node.primitive is nested_p and self.joins:
            return self._join(node)
        if node.name == "cond":
            branches, index = node.params["branches"], self.graph.fill(node.inputs[0], fixed=True)
            if index is not None and self.joins:
                return self.call(branches[int(index)], node.inputs[1:], in_jit)
            if len(branches) == 2 and self._is_worth_both_sides(node):
                return self._both_sides(node, avals, in_jit)
        if node.name == "stop_gradient" and not self.graph.differentiable:
            return node.inputs
        if node.name == "select_n":
            return [self._choose(node, *avals)]
        if node.name in _AS_FLOATS and avals[0].dtype == bool and self.graph.avals[node.inputs[0]].size >= SMALL:
            return self._in_floats(node)
        return self._add(node, avals)

    def _body(self, node: Node) -> Any:
        """The jaxpr to put in the node's place, if there is one."""
        if node.name in ("jit", "closed_call", "eval_jaxpr"):
            return node.params.get("jaxpr", node.params.get("call_jaxpr"))
        if self.graph.differentiable:
            return None
        if node.name in ("custom_jvp_call", "custom_vjp_call"):  # No two traces have equal rules.
            return node.params["call_jaxpr"]
        is_checkpoint = node.name in ("checkpoint", "remat2")
        return node.params["jaxpr"] if is_checkpoint and holds_loop(node.primitive, node.params) else None

    def _join(self, call: Node) -> list[int]:
        """The results of another graph, which is given its inputs, what it captured, and its numbers."""
        other = call.params["graph"]
        values = dict(zip((*other.inputs, *other.captured), call.inputs))
        numbers = call.inputs[len(values) :]
        for value, literal in other.literals.items():
            position = other.hyperparameters.get(value)
            is_fixed = position is None
            values[value] = self.graph.new_literal(literal, other.avals[value], True) if is_fixed else numbers[position]
        for node in other.nodes:
            moved = node._replace(inputs=tuple(values[value] for value in node.inputs))
            values.update(zip(node.outputs, self._take(moved, [other.avals[value] for value in node.outputs], True)))
        return [values[value] for value in other.outputs]

    def _in_floats(self, reduction: Node) -> tuple[int, ...]:
        """`all` or `any` as the least or greatest of zeros and ones, since kernels reduce only floats."""

        def reduced(flags: jax.Array) -> jax.Array:
            return _AS_FLOATS[reduction.name](flags.astype(np.float32), reduction.params["axes"]) > 0

        with reduction.context.manager:
            jaxpr = jax.make_jaxpr(reduced)(self.graph.avals[reduction.inputs[0]])
        return self.call(jaxpr, reduction.inputs, in_jit=True)

    def _is_worth_both_sides(self, cond: Node) -> bool:
        if jax.sharding.get_abstract_mesh().manual_axes or cond.effectful:
            return False
        operations = set(_operations(cond.primitive, cond.params, is_scalar=False))
        sources = {node.name for node in map(self.graph.producer, cond.inputs) if node}
        has_kernels = self.joins and decode_p.name in operations | sources
        return operations <= (_CHEAP_BESIDE_KERNELS if has_kernels else _CHEAP)

    def _both_sides(self, cond: Node, avals: Sequence[Any], in_jit: bool) -> list[int]:
        index, *operands = cond.inputs
        flag = self.graph.avals[index].update(dtype=np.dtype(bool), weak_type=False)
        params = {"new_dtype": flag.dtype, "weak_type": False, "sharding": None}
        (which,) = self._add(cond.beside(lax.convert_element_type_p, [index], **params), [flag])
        results = []
        for number, branch in enumerate(cond.params["branches"]):
            self._sides.append(_Side(cond, which, number, len(self.graph.avals)))
            results.append(self.call(branch, operands, in_jit))
            self._sides.pop()
        return [self._choose(cond.beside(lax.select_n_p, [which, *pair]), aval) for aval, *pair in zip(avals, *results)]

    def _choose(self, select: Node, aval: ShapedArray) -> int:
        """A choice between new codes and the old becomes part of the kernel, so that only one of them is ever held."""
        graph, (which, *choices) = self.graph, select.inputs
        if len(set(choices)) == 1 and graph.avals[choices[0]] == aval:
            return choices[0]
        if aval.memory_space == jax.memory.Space.Host:
            on_device = select._replace(inputs=(which, *(self._on_device(select, value) for value in choices)))
            chosen = self._choose(on_device, aval.update(memory_space=jax.memory.Space.Device))
            return self._add(select.beside(move_p, [chosen], space=aval.memory_space, avals=(aval,)), [aval])[0]
        fresh = {value: node for value in choices if (node := graph.producer(value)) and node.primitive in STORING}
        while (spread := graph.producer(which)) and spread.name == "broadcast_in_dim":
            if graph.avals[spread.inputs[0]].ndim not in (0, aval.ndim):
                break
            which = spread.inputs[0]
        if len(fresh) == 1 and len(choices) == 2 and graph.avals[which].dtype == bool:
            ((value, source),) = fresh.items()
            layout, port = source.params["layout"], stored_port(source, value)
            if set(graph.avals[which].shape[len(layout.leading) :]) <= {1}:
                params = {"layout": layout, "port": port, "fresh": 1 + choices.index(value), "avals": (aval,)}
                select = select.beside(keep_p, [which, *choices], **params)
        return self._add(select, [aval])[0]

    def _on_device(self, user: Node, value: int) -> int:
        """A value in host memory as it was before it went there, or as it has been fetched."""
        graph = self.graph
        if (stash := graph.producer(value)) and stash.primitive is move_p:
            return stash.inputs[0]
        for node in graph.nodes:
            if node.primitive is move_p and node.inputs == (value,):
                return node.outputs[0]
        aval = graph.avals[value].update(memory_space=jax.memory.Space.Device)
        return self._add(user.beside(move_p, [value], space=aval.memory_space, avals=(aval,)), [aval])[0]

    def _add(self, node: Node, avals: Sequence[Any]) -> tuple[int, ...]:
        if self.graph.differentiable and node.primitive not in (decode_p, move_p, *STORING):
            for side in self._sides:
                node = node._replace(inputs=tuple(self._guard(side, value) for value in node.inputs))
        return self.graph.new_node(node, avals)

    def _guard(self, side: _Side, value: int) -> int:
        """`value`, with no derivative unless `side` is taken. Zero times an untaken branch's NaN would be NaN."""
        graph, aval = self.graph, self.graph.avals[value]
        if value >= side.first or value in graph.literals or not jnp.issubdtype(aval.dtype, np.inexact):
            return value
        if value not in side.guarded:
            (stopped,) = graph.new_node(side.cond.beside(lax.stop_gradient_p, [value]), [aval])
            choices = (stopped, value) if side.number else (value, stopped)
            (side.guarded[value],) = graph.new_node(side.cond.beside(lax.select_n_p, [side.which, *choices]), [aval])
        return side.guarded[value]


def _operations(primitive: core.Primitive, params: dict[str, Any], is_scalar: bool) -> Iterator[str]:
    """The names of the operations on arrays that an operation is or has inside."""
    if params.get("branches_platforms"):
        yield "platform_dependent"
    elif primitive.name in ("jit", "cond"):
        for eqn in (eqn for jaxpr in core.jaxprs_in_params(params) for eqn in jaxpr.eqns):
            shapes = [getattr(atom.aval, "shape", ()) for atom in (*eqn.invars, *eqn.outvars)]
            yield from _operations(eqn.primitive, eqn.params, not any(shapes))
    elif primitive is nested_p:
        yield primitive.name
        graph = params["graph"]
        for node in graph.nodes:
            yield from _operations(node.primitive, node.params, all(map(graph.is_scalar, node.inputs + node.outputs)))
    elif not is_scalar or any(core.jaxprs_in_params(params)):
        yield primitive.name
