"""Works out what each part of a foreign optimizer's state is for, from the trace of its update.

Only two kinds of state bear rounding: a signed average of gradients, and a non-negative statistic that ends under a
root or in a denominator. Reading the trace, and not running it, works under `jit` and needs no field names.
"""

import operator
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..fusion import Graph, Node

# How a value depends on a source, element by element: times a known number, times some scalar, or in another way.
Gain = float | str
SCALED, NONLINEAR = "scaled", "nonlinear"

_FOLDS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}
_COPIES = {"convert_element_type", "copy", "copy_p", "pvary", "stop_gradient", "sharding_constraint", "reshard"}
_ROOTS = {"sqrt", "rsqrt", "log", "pow", "cbrt"}
_KEEP_SIGN = {"add", "mul", "div", "min", "integer_pow", "pow", "cbrt", "broadcast_in_dim", "reshape", "squeeze"}
_KEEP_SIGN |= {"reduce_sum", "reduce_max", *_COPIES}


class Role(NamedTuple):
    """What one array of state is.

    Attributes:
        exact: Why it must not be rounded, or "" if it may be.
        signed: Whether it takes both signs.
        decay: The share of it left after a step with no gradient, if the trace shows that.
        partners: The non-negative state that it may be divided by for storage.
    """

    exact: str = ""
    signed: bool = False
    decay: float | None = None
    partners: tuple[int, ...] = ()


class Update(NamedTuple):
    """A traced update, and which of its values are which. `successors` maps each old state array to the new."""

    graph: Graph
    gradients: Collection[int]
    params: Collection[int]
    updates: Collection[int]
    successors: Mapping[int, int]


def find_roles(update: Update, fills: Mapping[int, Any]) -> dict[int, Role]:
    """The role of each state array in `fills`, which has the constant that it starts as, or None."""
    graph, successors = update.graph, update.successors
    gains = _gains(graph, [*update.gradients, *update.params, *fills])
    positive = {state for state, fill in fills.items() if fill is not None and fill >= 0}
    while True:
        is_positive = _non_negative(graph, positive)
        if (kept := {state for state in positive if successors[state] in is_positive}) == positive:
            break
        positive = kept

    rooted: set[int] = set()
    fragile: set[int] = set()  # Rounding could take a difference under a root below zero.
    for node in graph.nodes:
        if node.name in _ROOTS or node.name == "div" or node.params.get("y", 0) < 0:
            value = node.inputs[node.name == "div"]
            (rooted if value in is_positive else fragile).update(gains.get(value, ()))
    used = {source for value in update.updates for source in gains.get(value, ())}
    used |= {source for state in used & successors.keys() for source in gains.get(successors[state], ())}

    def role(state: int) -> Role:
        sources = gains.get(successors[state], {})
        gain = sources.get(state, 0.0)
        decay = gain if isinstance(gain, float) else None
        pull = [abs(g) for source, g in sources.items() if source in update.params and isinstance(g, float)]
        follows_gradient = any(source in update.gradients for source in sources)
        follows_weights = any(source in update.params for source in sources)
        if fills[state] is None or (follows_weights and not (follows_gradient and state in used)):
            return Role("weights")
        if decay is not None and 0 < decay < 1 and max(pull, default=0) >= (1 - decay) / 2:
            return Role("weights")
        if state in fragile:
            return Role("difference")
        if state in used and state in positive and state in rooted and state in sources:
            return Role(decay=decay)
        if state in used and state not in positive and (gain == SCALED or (decay is not None and 0 < decay < 1)):
            return Role(signed=True, decay=decay)
        return Role("unclear")

    roles = {state: role(state) for state in fills}
    for value in update.updates:
        reached = [state for state in sorted(gains.get(value, ())) if state in roles and not roles[state].exact]
        for state in filter(lambda state: roles[state].signed, reached):
            # An average of steps that were already divided by a root has no need of that root.
            partners = [other for other in reached if not roles[other].signed and other not in gains[successors[state]]]
            roles[state] = roles[state]._replace(partners=tuple(partners))
    return roles


def _gains(graph: Graph, sources: Collection[int]) -> dict[int, dict[int, Gain]]:
    """For each array, how it depends on each source. What passes through a scalar, such as a norm, is not followed."""
    gains: dict[int, dict[int, Gain]] = {source: {source: 1.0} for source in sources}
    factors: dict[int, Gain] = {value: float(np.real(x)) for value, x in graph.literals.items()}
    for node in graph.nodes:
        inputs = [gains.get(value, {}) for value in node.inputs]
        if all(map(graph.is_scalar, node.outputs)) or (node.name == "broadcast_in_dim" and not inputs[0]):
            factors.update(dict.fromkeys(node.outputs, _fold(graph, node, factors)))
        elif any(inputs):
            scalars = [factors.get(value, SCALED if graph.is_scalar(value) else NONLINEAR) for value in node.inputs]
            gains.update(dict.fromkeys(node.outputs, _combine(node, inputs, scalars)))
    return gains


def _fold(graph: Graph, node: Node, factors: Mapping[int, Gain]) -> Gain:
    """A scalar as a factor. One made from a boolean switches state on and off, and is no decay."""
    args = [factors.get(value, SCALED) for value in node.inputs]
    if node.name == "convert_element_type" and graph.avals[node.inputs[0]].dtype == bool:
        return NONLINEAR
    if node.name in _COPIES or node.name == "broadcast_in_dim":
        return args[0]
    if node.name in _FOLDS and all(isinstance(arg, float) for arg in args):
        return _FOLDS[node.name](*args)  # type: ignore[operator]
    return NONLINEAR if node.name in _FOLDS and NONLINEAR in args else SCALED


def _combine(node: Node, inputs: list[dict[int, Gain]], scalars: list[Gain]) -> dict[int, Gain]:
    if node.name in _COPIES:
        return inputs[0]
    if node.name == "select_n" and not inputs[0]:
        # A step that is skipped leaves the state as it was, and says nothing of its decay.
        merged: dict[int, Gain] = {}
        for case in inputs[1:]:
            merged |= {source: gain for source, gain in case.items() if merged.get(source, 1.0) == 1.0}
        return merged
    factors: list[Gain]
    match node.name:
        case "add" | "sub" | "neg":
            factors = {"add": [1.0, 1.0], "sub": [1.0, -1.0], "neg": [-1.0]}[node.name]  # type: ignore[assignment]
        case "mul":
            factors = scalars[::-1]
        case "div":
            factors = [1 / scalars[1] if isinstance(scalars[1], float) and scalars[1] else scalars[1], NONLINEAR]
        case _:
            factors = [NONLINEAR] * len(inputs)
    total: dict[int, Gain] = {}
    for sources, factor in zip(inputs, factors):
        for source, gain in sources.items():
            total[source] = _arithmetic(operator.add, total.get(source, 0.0), _arithmetic(operator.mul, gain, factor))
    return total


def _arithmetic(operation: Any, x: Gain, y: Gain) -> Gain:
    if isinstance(x, float) and isinstance(y, float):
        return operation(x, y)
    return NONLINEAR if NONLINEAR in (x, y) else SCALED


def _non_negative(graph: Graph, assumed: Collection[int]) -> set[int]:
    """The values that cannot be negative if those assumed are not. Hyperparameters are taken to be in [0, 1]."""
    known = {value for value, x in graph.literals.items() if np.real(x) >= 0}
    known |= {value for value in (*graph.inputs, *graph.captured) if graph.is_scalar(value)} | set(assumed)
    sign_of: dict[int, int] = {}  # A value with the same sign, so that `(c * g) * g` is seen to be a square.
    for node in graph.nodes:
        name, signs = node.name, [value in known for value in node.inputs]
        factors = [sign_of.get(value, value) for value in node.inputs if value not in known]
        if len(factors) == 1 and (name in ("mul", "div") or name in _COPIES):
            sign_of[node.outputs[0]] = factors[0]
        is_square = name == "mul" and len(factors) == 2 and factors[0] == factors[1]
        is_square |= name == "integer_pow" and node.params["y"] % 2 == 0
        is_scalar = all(map(graph.is_scalar, node.inputs))
        if (
            is_square
            or _is_blend(graph, node, sign_of, known)
            or name in ("abs", "square", "sqrt", "rsqrt", "exp")
            or (name == "max" and any(signs))
            or (name == "select_n" and all(signs[1:]))
            or (name in _KEEP_SIGN and all(signs))
            or (is_scalar and name not in ("neg", "mul", "div", "broadcast_in_dim", *_COPIES))
        ):
            known.update(node.outputs)
    return known


def _is_blend(graph: Graph, node: Node, sign_of: Mapping[int, int], known: Collection[int]) -> bool:
    """Whether `node` is `x + c * (y - x)` for non-negative `x` and `y`, the other way to write an average."""
    if node.name != "add":
        return False
    for x, change in (node.inputs, node.inputs[::-1]):
        difference = graph.producer(sign_of.get(change, x))
        if difference and difference.name == "sub" and difference.inputs[1] == x:
            return all(value in known for value in difference.inputs)
    return False
