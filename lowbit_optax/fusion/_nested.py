"""A fused function that another calls within a `cond` or a `jit`.

The outer graph takes its nodes if it can. Anywhere else it is an ordinary operation, which runs kernels of its own.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import ad, batching, mlir

from ._execute import run_graph
from ._graph import Graph
from ._markers import nested_p
from ._schedule import Memory


def run_nested(
    graph: Graph, memory: Memory, arrays: Sequence[jax.Array], numbers: Sequence[jax.Array | np.generic]
) -> list[jax.Array]:
    """As `run_graph`."""
    return nested_p.bind(*arrays, *numbers, graph=graph, memory=memory)


def _run(*operands: jax.Array, graph: Graph, memory: Memory) -> list[jax.Array]:
    count = len(graph.inputs) + len(graph.captured)
    return run_graph(graph, memory, operands[:count], operands[count:])


def _derivative(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    varying = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def run(changed: dict[int, jax.Array]) -> list[jax.Array]:
        return _run(*(changed.get(i, x) for i, x in enumerate(primals)), **params)

    return jax.jvp(run, [{i: primals[i] for i in varying}], [varying])


def _batched(operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> Any:
    outputs = jax.vmap(functools.partial(_run, **params), tuple(axes))(*operands)
    return outputs, [0] * len(outputs)


nested_p.def_impl(_run)
nested_p.def_abstract_eval(lambda *_, graph, memory: [graph.avals[value] for value in graph.outputs])
mlir.register_lowering(nested_p, mlir.lower_fun(_run))
ad.primitive_jvps[nested_p] = _derivative
batching.primitive_batchers[nested_p] = _batched
