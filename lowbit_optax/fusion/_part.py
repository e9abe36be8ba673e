"""Runs some of a graph's nodes in kernels of their own."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import jax

from ._fuse import fuse
from ._graph import Graph

Key = TypeVar("Key", bound=Hashable)


def run_part(
    graph: Graph,
    evaluate: Callable[[dict[Key, jax.Array], Mapping[int, Any]], Mapping[Key, jax.Array]],
    inputs: Mapping[Key, jax.Array],
    wanted: Sequence[Key],
    replaces: Mapping[Key, Key],
) -> dict[Key, jax.Array]:
    """The `wanted` results of `evaluate`, which binds nodes to `inputs` and to the graph's literals.

    `replaces` has the input that a result may overwrite.
    """
    pairs = {new: replaces[new] for new in wanted if new in replaces and replaces[new] in inputs}
    given, results = list(dict.fromkeys([*pairs.values(), *inputs])), list(dict.fromkeys([*pairs, *wanted]))

    @jax.jit  # What is a literal in here stays a constant, and what is passed in stays a hyperparameter.
    def part(arrays: Sequence[jax.Array], numbers: Sequence[jax.Array]) -> list[jax.Array]:
        literals = graph.literals | {value: numbers[position] for value, position in graph.hyperparameters.items()}
        values = evaluate(dict(zip(given, arrays)), literals)
        return [values[key] for key in results]

    return dict(zip(results, fuse(lambda arrays: part(arrays, graph.numbers))([inputs[key] for key in given])))
