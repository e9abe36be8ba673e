"""Takes the passes of a plan, and runs the optimizer's graph piece by piece in and between them."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .. import fusion, trees
from ..trees import PyTree
from ._gradients import Gradients, Rider
from ._layers import Recipe, Slice
from ._loops import Layer, Stack
from ._passes import Passes

_WORTH_A_WARNING = 1e-3  # of all the weights


class Stepper:
    """Computes `function(kept, grads)`, which returns a tree like `kept` and may use the markers of `fusion`."""

    def __init__(self, function: Callable[[PyTree, PyTree], PyTree], kept: PyTree, gradients: Gradients) -> None:
        graph, arrays, self._structure = fusion.trace(function)(kept, gradients.types)
        self.graph, self.gradients = graph, gradients
        types = trees.by_name(gradients.types)
        first = len(graph.inputs) - len(types)
        self._positions = {value: position for position, value in enumerate(graph.inputs[first:])}
        self._known: dict[int, Any] = {**dict(zip(graph.inputs[:first], arrays)), **graph.captured}
        pairs = zip(graph.outputs, graph.inputs[:first])
        self._replaces = {new: old for new, old in pairs if _alike(graph.avals[new], graph.avals[old])}
        stacked = {value: gradients.stacked.get(position) for value, position in self._positions.items()}
        self.passes = Passes(graph, stacked, {graph.inputs[first + i]: why for i, why in gradients.held.items()})
        _warn_of(types, {self._positions[value]: why for value, why in self.passes.held.items()})

    def run(self, value: jax.Array) -> PyTree:
        """The function's result. `value` is the loss, which has to read the weights before any is overwritten."""
        done = [value]
        for turn, work in enumerate(self.passes.work):
            self._take_pass(_seed(done), work, is_first=turn == 0)
            done = [self._known[x] for values in work.values() for x in values if x not in self._replaces]
        effects = [position for position, node in enumerate(self.graph.nodes) if node.effectful]
        self._compute(self.graph.outputs, {}, effects)
        return self._structure.unflatten(self._known[x] for x in self.graph.outputs)

    def _take_pass(self, seed: jax.Array, work: Mapping[Any, list[int]], *, is_first: bool) -> None:
        riders = {site: self._rider(values) for site, values in work.items() if isinstance(site, int)}
        others = [value for site, values in work.items() if site not in riders for value in values]
        read = self.graph.read_by(self.graph.needed(others, self._known)).union(others)
        held = list(self.passes.held) if is_first else []
        passing = [value for value in self._positions if value in read and value not in self.passes.held]
        arrays = self.gradients.backward(
            seed, map(self._positions.__getitem__, held + passing), riders, is_first=is_first
        )
        self._known.update(zip(held, arrays))
        self._compute(others, dict(zip(passing, arrays[len(held) :])))

    def _compute(self, wanted: Sequence[int], gradients: Mapping[int, jax.Array], effects: Sequence[int] = ()) -> None:
        """Makes values known, outside any loop."""
        graph, given = self.graph, self._known | dict(gradients)
        wanted = [value for value in dict.fromkeys(wanted) if value not in self._known]
        positions = graph.needed(wanted, given, effects)
        read = graph.read_by(positions).union(wanted)

        def evaluate(inputs: dict[int, jax.Array], literals: Mapping[int, Any]) -> dict[int, jax.Array]:
            values = {**literals, **inputs}
            for node in map(graph.nodes.__getitem__, positions):
                values.update(zip(node.outputs, node.bind([values[value] for value in node.inputs])))
            return values

        if wanted or effects:
            inputs = {value: array for value, array in given.items() if value in read}
            self._known |= fusion.run_part(graph, evaluate, inputs, wanted, self._replaces)

    def _rider(self, values: list[int]) -> Rider:
        graph, homes = self.graph, self.passes.homes
        totals = {value: graph.nodes[graph.producers[value]] for value in values if value in self.passes.totals}
        terms = {value: Slice(node.inputs[0], homes[node.inputs[0]].axis) for value, node in totals.items()}
        axes = {value: homes[value].axis or 0 for value in values if value not in totals}
        results = [Slice(value, axis) for value, axis in axes.items()]
        recipe = Recipe(graph, [*results, *terms.values()], self._known)
        gradients = [part for part in recipe.sources if part.value in self._positions and part.value not in self._known]
        others = [part for part in recipe.sources if part not in gradients]
        self._compute([value for value, _ in others], {})
        replaces = {new: Slice(self._replaces[new.value], new.axis) for new in results if new.value in self._replaces}
        fresh = [part for part in results if part not in replaces] + [Slice(value, None) for value in totals]

        def evaluate(inputs: dict[Slice, jax.Array], literals: Mapping[int, Any]) -> dict[Slice, jax.Array]:
            layers = recipe.run(inputs[_INDEX], inputs, literals)
            return layers | {Slice(value, None): node.bind([layers[terms[value]]])[0] for value, node in totals.items()}

        def visit(layer: Layer, arrays: Sequence[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            inputs = {part: layer.of(self._known[part.value], part.axis) for part in others}
            inputs |= {_INDEX: layer.index, **dict(zip(gradients, arrays))}
            layers = fusion.run_part(graph, evaluate, inputs, [*replaces, *fresh], replaces)
            return [layers[part] for part in replaces], [layers[part] for part in fresh]

        def finish(stacks: Sequence[jax.Array], stacked: Sequence[jax.Array]) -> None:
            self._known.update({part.value: array for part, array in zip(replaces, stacks)})
            for (value, axis), array in zip(fresh, stacked):
                if axis is None:
                    (self._known[value],) = (
                        totals[value]._replace(params=totals[value].params | {"axes": (0,)}).bind([array])
                    )
                else:
                    self._known[value] = jnp.moveaxis(array.squeeze(axis + 1), 0, axis)

        rewritten = [Stack(self._known[old.value], axes[new.value]) for new, old in replaces.items()]
        return Rider([self._positions[value] for value, _ in gradients], rewritten, visit, finish)


_INDEX = Slice(-1, None)


def _seed(earlier: Sequence[jax.Array]) -> jax.Array:
    """A 1 that is known only after the `earlier` arrays, or XLA would see that passes are alike and merge them."""
    seed = jnp.float32(1)
    for x in earlier:  # The CPU's compiler drops a barrier before it looks for what to merge.
        if not x.shape and not jax.typeof(x).manual_axis_type.varying:
            seed = jnp.maximum(seed, x != 0)
    return lax.optimization_barrier((seed, [x for x in earlier if not jax.typeof(x).manual_axis_type.varying]))[0]


def _alike(new: Any, old: Any) -> bool:
    return new.update(weak_type=False) == old.update(weak_type=False)


def _warn_of(types: Mapping[str, jax.ShapeDtypeStruct], held: Mapping[int, str]) -> None:
    paths, sizes = list(types), [x.size for x in types.values()]
    by_reason: dict[str, list[str]] = {}
    for position, reason in sorted(held.items()):
        if sizes[position] >= max(_WORTH_A_WARNING * sum(sizes), 4096):
            by_reason.setdefault(reason, []).append(repr(paths[position]))
    for reason, names in by_reason.items():
        listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        warnings.warn(f"step_in_backward holds the whole gradient of {listed}: {reason}.", stacklevel=4)
