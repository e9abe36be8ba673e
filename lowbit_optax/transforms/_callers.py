"""Finds out what Optax will do with an update once we return it.

A rounded update is right only if it reaches the weight as it is. Optax tells a transformation nothing of the chain
that it is in, so this looks at the calls that are in progress.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import optax
import optax.contrib

from .. import fusion, trees
from ..trees import PyTree
from ._halves import is_half
from ._handover import Handover, is_ours

# The states of the wrappers that return an update as it is, or zeros in its place.
_PASSING_ON = (
    optax.ApplyIfFiniteState,
    optax.ConditionallyMaskState,
    optax.ConditionallyTransformState,
    optax.InjectStatefulHyperparamsState,
    optax.MaskedState,
    optax.MultiStepsState,
    optax.PartitionState,
    optax.contrib.SplitRealAndImaginaryState,
)


def rounded_by_no_later_part(paths: Sequence[str]) -> list[str]:
    """Those of `paths` that are the caller's to round. Raises if the update of one would be changed afterwards."""
    left = list(paths)
    changers: dict[str, str] = {}
    for name, variables in _updates_in_progress():
        state = variables["state"]
        if isinstance(state, optax.contrib.ScheduleFreeState) and any(
            map(is_half, jax.tree.leaves((state.z, state.weight_sum)))
        ):
            raise ValueError(
                f"schedule_free keeps 16-bit sums for the weight {paths[0]!r}. Small steps vanish in them, out of the "
                "reach of round_weights. Use lowbit.step, which rounds them too."
            )
        if name in ("chain", "named_chain"):
            changed, taken = _try_the_rest(variables, left)
            changers |= dict.fromkeys(changed, "a later part of its chain")
            left = [path for path in left if path not in taken]
        elif not (is_ours(state) or isinstance(state, _PASSING_ON)):
            changers |= dict.fromkeys(left, name)
        if not left:
            break
    for path in left:
        if path in changers:
            raise ValueError(
                f"The update of the 16-bit weight {path!r} would be rounded here and then changed by {changers[path]}, "
                "which makes the step too long or too short. Round last, with optax.chain(..., lowbit.round_weights()) "
                "around it all. lowbit.step does so by itself for stochastic rounding."
            )
    return left


def _updates_in_progress() -> Iterator[tuple[str, Mapping[str, Any]]]:
    """From the inside out, each of Optax's running `update` functions: the name of its maker, and its variables."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        is_update = "update" in code.co_name and code.co_varnames[1 : min(3, code.co_argcount)] == ("state", "params")
        if is_update and frame.f_globals.get("__name__", "").startswith("optax."):
            name = code.co_qualname.partition(".")[0]
            if name not in ("with_extra_args_support", "flatten"):  # These have no state to be known by.
                yield name, frame.f_locals


def _try_the_rest(chain: Mapping[str, Any], paths: Sequence[str]) -> tuple[list[str], list[str]]:
    """Traces the parts that a chain has yet to run. Returns the paths that they change, and those that they round."""
    if "update_fns" in chain:
        parts = list(zip(chain["update_fns"], chain["state"]))
    else:
        parts = [(tx.update, chain["state"][name]) for name, tx in chain["transforms"]]
    rest, params, handover = parts[len(chain["new_state"]) + 1 :], chain["params"], Handover()
    if not rest:
        return [], []

    def run(updates: PyTree) -> Any:
        for update, state in rest:
            with handover.offered_to(state) as offered:
                updates, _ = update(updates, offered, params, **chain["extra_args"])
        return updates

    updates = params if isinstance(params, optax.LookaheadParams) else chain["updates"]
    graph, _, structure = fusion.trace(run)(updates)
    before = dict(zip(trees.by_name(updates), graph.inputs))
    after = trees.by_name(structure.unflatten(graph.outputs))
    changed = {path for path, value in after.items() if value != before.get(path) and graph.fill(value) != 0}
    taken = {path for rounding, group in handover.requests if rounding.is_final for path in group}
    # Inside a wrapper that renames the weights, a path may stand for any of them.
    halves = {path for path, weight in trees.by_name(params).items() if is_half(weight)}
    meanings = {path: {path} if path in before else halves for path in paths}
    return [path for path in paths if meanings[path] & changed], [path for path in paths if meanings[path] <= taken]
