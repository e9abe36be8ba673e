"""Traces a function that uses the markers, and runs it as kernels and XLA operations."""

import contextvars
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from ..backends.cpu import is_computed, waits
from ..dispatch import is_on_one_cpu
from ._execute import run_graph
from ._graph import Graph
from ._nested import run_nested
from ._schedule import Memory
from ._snapshot import snapshot

_fusing: contextvars.ContextVar[Any] = contextvars.ContextVar("fusing", default=None)
_graphs: weakref.WeakKeyDictionary[Any, dict[bool, Graph]] = weakref.WeakKeyDictionary()


def _is_fusing() -> bool:
    """Whether the caller is being traced by `fuse` itself, and not within a `cond` or `jit` under it."""
    return _fusing.get() == get_opaque_trace_state()


def _may_be_joined(graph: Graph) -> bool:
    """Whether another fused function is being traced, and `graph` means the same wherever that one puts it."""
    if _fusing.get() is None or jax.sharding.get_abstract_mesh().manual_axes:
        return False
    return not graph.communicates and not any(node.effectful for node in graph.nodes)


def fuse(function: Callable[..., Any], *, takes_gradients: bool = False) -> Callable[..., Any]:
    """Makes a function that uses the markers callable anywhere that JAX code is.

    The result's leaves may take the memory of the leading arguments' leaves, in order. Leaves of the arguments that
    are neither arrays nor floats are static. Called from another fused function, it joins that one's kernels.
    `takes_gradients` says that the first argument is one that callers of `jit` do not usually donate.
    """

    def fused(*args: Any) -> Any:
        if _is_fusing():
            return function(*args)
        graph, arrays, structure = trace(function, differentiable=True)(*args)
        # To write over an array that the caller keeps, XLA would first copy it. An eager caller keeps them all.
        kept = len(jax.tree.leaves(args[0])) if takes_gradients else 0
        spare = {
            old: x
            for i, (old, x, _) in enumerate(zip(graph.inputs, arrays, graph.outputs))
            if isinstance(x, jax.core.Tracer) and (i >= kept or is_computed(x))
        }
        computed = {value: x for value, x in zip(graph.inputs, arrays) if is_computed(x)}
        memory = Memory(frozenset(spare), in_pieces=not jax.sharding.get_abstract_mesh().manual_axes)
        if is_on_one_cpu(arrays):  # Other compilers need no such help.
            memory = memory._replace(waits=tuple(waits(spare, computed).items()), in_turn=not computed, in_kernels=True)
        run = run_nested if _may_be_joined(graph) else run_graph
        return structure.unflatten(run(graph, memory, [*arrays, *graph.captured.values()], graph.numbers))

    return fused


def trace(function: Callable[..., Any], *, differentiable: bool = False) -> Callable[..., tuple[Graph, list[Any], Any]]:
    """Returns a function of the same arguments that gives their graph, its inputs, and the result's tree structure.

    The graph is a `differentiable` one if that is asked for and the function reads a tracer.
    """

    def traced(*args: Any) -> tuple[Graph, list[Any], Any]:
        leaves, structure = jax.tree.flatten(args)
        static = tuple((i, type(leaf), leaf) for i, leaf in enumerate(leaves) if not _is_array(leaf))
        arrays = list(filter(_is_array, leaves))
        key = snapshot(function, static)
        make_jaxpr = _jaxpr_maker() if key is None else _kept_jaxpr_maker(key)
        jaxpr, shapes = make_jaxpr(function, structure, static, arrays)
        is_traced = differentiable and any(isinstance(x, jax.core.Tracer) for x in (*arrays, *jaxpr.consts))
        # A graph that holds arrays or tracers must not outlive the call.
        graphs = {} if jaxpr.consts else _graphs.setdefault(jaxpr.jaxpr, {})
        if is_traced not in graphs:
            graphs[is_traced] = Graph(jaxpr, is_traced)
        return graphs[is_traced], arrays, jax.tree.structure(shapes)

    return traced


def _jaxpr_maker() -> Callable[..., Any]:
    """A new function each time, since JAX keeps a function's traces for as long as it lives."""

    def flat(function: Any, structure: Any, static: tuple[tuple[int, type, Any], ...], leaves: list[Any]) -> Any:
        leaves = list(leaves)
        for position, _, leaf in static:
            leaves.insert(position, leaf)
        token = _fusing.set(get_opaque_trace_state())
        try:
            return function(*structure.unflatten(leaves))
        finally:
            _fusing.reset(token)

    return jax.make_jaxpr(flat, static_argnums=(0, 1, 2), return_shape=True)


@functools.lru_cache(maxsize=32)
def _kept_jaxpr_maker(_snapshot: Hashable) -> Callable[..., Any]:
    return _jaxpr_maker()


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | float | jax.ShapeDtypeStruct)
