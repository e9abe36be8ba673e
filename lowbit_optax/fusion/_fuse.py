"""Traces a function that uses the markers, and runs it as kernels and XLA operations."""

import contextvars
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from .._shards import may_be_split
from ._execute import Executor
from ._graph import Graph
from ._readers import is_computed, waits
from ._schedule import Memory, schedule

_fusing: contextvars.ContextVar[Any] = contextvars.ContextVar("fusing", default=None)
_graphs: weakref.WeakKeyDictionary[Any, Graph] = weakref.WeakKeyDictionary()


def _is_fusing() -> bool:
    """Whether the caller is being traced by `fuse` itself, and not within a `cond` or `jit` under it."""
    return _fusing.get() == get_opaque_trace_state()


def fuse(function: Callable[..., Any], *, takes_gradients: bool = False) -> Callable[..., Any]:
    """Makes a function that uses the markers callable anywhere that JAX code is.

    The result's leaves may take the memory of the leading arguments' leaves, in order. Leaves of the arguments that
    are neither arrays nor floats are static. Called from another fused function, it joins that one's kernels.
    `takes_gradients` says that the first argument is one that callers of `jit` do not usually donate.
    """
    traced = trace(function)

    def fused(*args: Any) -> Any:
        if _is_fusing():
            return function(*args)
        graph, arrays, structure = traced(*args)
        # To write over an array that the caller keeps, XLA would first copy it. An eager caller keeps them all.
        kept = len(jax.tree.leaves(args[0])) if takes_gradients else 0
        spare = {
            old: x
            for i, (old, x, _) in enumerate(zip(graph.inputs, arrays, graph.outputs))
            if isinstance(x, jax.core.Tracer) and (i >= kept or is_computed(x))
        }
        computed = {value: x for value, x in zip(graph.inputs, arrays) if is_computed(x)}
        memory = Memory(frozenset(spare))
        if jax.default_backend() == "cpu" and not may_be_split(arrays):  # Other compilers need no such help.
            memory = Memory(memory.spare, tuple(waits(spare, computed).items()), in_turn=not computed, in_kernels=True)
        return structure.unflatten(_run(graph, memory, [*arrays, *graph.captured.values()]))

    return fused


def trace(function: Callable[..., Any]) -> Callable[..., tuple[Graph, list[Any], Any]]:
    """Returns a function of the same arguments that gives their graph, its inputs, and the result's tree structure."""

    def flat(structure: Any, static: tuple[tuple[int, type, Any], ...], leaves: list[Any]) -> Any:
        leaves = list(leaves)
        for position, _, leaf in static:
            leaves.insert(position, leaf)
        token = _fusing.set(get_opaque_trace_state())
        try:
            return function(*structure.unflatten(leaves))
        finally:
            _fusing.reset(token)

    make_jaxpr = jax.make_jaxpr(flat, static_argnums=(0, 1), return_shape=True)

    def traced(*args: Any) -> tuple[Graph, list[Any], Any]:
        leaves, structure = jax.tree.flatten(args)
        static = tuple((i, type(leaf), leaf) for i, leaf in enumerate(leaves) if not _is_array(leaf))
        arrays = list(filter(_is_array, leaves))
        jaxpr, shapes = make_jaxpr(structure, static, arrays)
        if jaxpr.consts:  # A graph that holds arrays or tracers must not outlive the call.
            return Graph(jaxpr), arrays, jax.tree.structure(shapes)
        if jaxpr.jaxpr not in _graphs:
            _graphs[jaxpr.jaxpr] = Graph(jaxpr)
        return _graphs[jaxpr.jaxpr], arrays, jax.tree.structure(shapes)

    return traced


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | float | jax.ShapeDtypeStruct)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _run(graph: Graph, memory: Memory, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    return Executor(graph, schedule(graph, memory), arrays).run()
