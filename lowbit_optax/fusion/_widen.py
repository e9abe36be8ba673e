"""Runs a graph with its 16-bit arithmetic in float32, so that its results can be rounded once."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from ..blocks import ELEMENTWISE
from ._graph import Graph
from ._node import Node
from ._translate import F32, HALVES

# These take any float type, and name none among their parameters.
_MOVES = {"broadcast_in_dim", "concatenate", "copy", "pvary", "reshape", "select_n", "slice", "split", "stop_gradient"}
_ARITHMETIC = {*ELEMENTWISE, "clamp", "integer_pow", "pow", "square"} - _MOVES


def in_float32(graph: Graph, arguments: Sequence[Any] = ()) -> list[Any]:
    """The graph's outputs. A 16-bit one comes as a float32 if rounding it would lose something.

    The function was traced with its own types, so it accepts whatever it does in plain JAX.
    """
    values = {**graph.literals, **graph.captured, **dict(zip(graph.inputs, arguments, strict=True))}
    for node in graph.nodes:
        values.update(zip(node.outputs, _evaluate(graph, node, [values[value] for value in node.inputs])))
    return [values[value] for value in graph.outputs]


def _evaluate(graph: Graph, node: Node, args: Sequence[Any]) -> Sequence[Any]:
    dtypes: list[Any] = [getattr(graph.avals[value], "dtype", None) for value in node.inputs]
    is_half = [dtype in HALVES for dtype in dtypes]
    is_widened = any(half and jax.typeof(x).dtype == F32 for x, half in zip(args, is_half))
    if node.name == "convert_element_type":
        if node.params["new_dtype"] in HALVES and (dtypes[0] == F32 or is_widened):
            return args
        return node.bind(args)
    if node.name in _ARITHMETIC or (node.name in _MOVES and is_widened):
        return node.bind([lax.convert_element_type(x, F32) if half else x for x, half in zip(args, is_half)])
    args = [lax.convert_element_type(x, dtype) if half else x for x, dtype, half in zip(args, dtypes, is_half)]
    if node.name == "cond" and (wide := _to_widen(graph, node)):
        branches = [
            functools.partial(_branch, Graph(branch, graph.differentiable, joins=False), wide)
            for branch in node.params["branches"]
        ]
        return lax.switch(args[0], branches, *args[1:])
    return node.bind(args)


def _to_widen(graph: Graph, cond: Node) -> set[int]:
    """The positions of the 16-bit results that are sums, from which rounding may take a whole term.

    Widening the others would only cost memory: an update that is rounded by itself loses little.
    """
    if cond.params.get("branches_platforms"):
        return set()
    branches = [Graph(branch, joins=False) for branch in cond.params["branches"]]
    return {i for branch in branches for i, value in enumerate(branch.outputs) if _is_sum(branch, value)}


def _is_sum(graph: Graph, value: int) -> bool:
    node = graph.producer(value)
    if node is None or getattr(graph.avals[value], "dtype", None) not in HALVES:
        return False
    if node.name == "cond":
        return node.outputs.index(value) in _to_widen(graph, node)
    if node.name in ("select_n", "convert_element_type"):
        return any(_is_sum(graph, x) or _adds(graph.producer(x)) for x in node.inputs)
    return _adds(node)


def _adds(node: Node | None) -> bool:
    return node is not None and node.name in ("add", "sub")


def _branch(graph: Graph, wide: set[int], *args: Any) -> list[Any]:
    results = in_float32(graph, args)
    avals = [graph.avals[value] for value in graph.outputs]
    return [
        lax.convert_element_type(x, F32 if i in wide else aval.dtype) if aval.dtype in HALVES else x
        for i, (x, aval) in enumerate(zip(results, avals))
    ]
