"""Decides, once, how each array of an optimizer's state is stored."""

import collections
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from .. import _trees, fusion
from ..formats import EXACT, choose
from ..formats.whole import WHOLE
from ._options import Options, Request
from ._placement import whole_shape
from ._roles import Role, Update, find_roles
from ._rounding import HALVES, is_half
from ._state import Moment, Storage, holds_quantized, is_quantized


class Plan(NamedTuple):
    """An optimizer's state before any of it exists.

    Attributes:
        inner: The types of the wrapped optimizer's state.
        fills: By path in that state, the constant that each array starts as, or None.
        moments: By parameter, the arrays that follow it, as yet with no contents.
    """

    inner: Any
    fills: dict[str, Any]
    moments: dict[str, list[Moment]]


def widen(tree: Any) -> Any:
    """16-bit floats as float32. The wrapped optimizer sees only these, so its state and its math are float32."""
    return jax.tree.map(lambda x: x.astype(np.float32) if is_half(x) else x, tree)


def like_gradients(params: Any) -> Any:
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def make_plan(inner: optax.GradientTransformation, options: Options, params: Any) -> Plan:
    graph, _, structure = fusion.trace(lambda params: inner.init(widen(params)))(params)
    state = structure.unflatten(_type(graph.avals[value]) for value in graph.outputs)
    _check_not_quantized(state, like_gradients(params))
    fills = dict(zip(_trees.by_name(state), map(graph.fill, graph.outputs)))
    weights = _trees.by_name(like_gradients(params))
    owners = {_trees.join(name, path): (name, path) for name, path in _follow(state, like_gradients(params))}
    shapes = {path: whole_shape(weights[path]) for _, path in owners.values()}
    requests = options.requests(like_gradients(params), {path: math.prod(shape) for path, shape in shapes.items()})
    _check_fields(requests, {name.rpartition("/")[2] for name, _ in owners.values()})

    roles = _roles(inner, params, state, {place: fills[place] for place in owners})
    moments = collections.defaultdict(list)
    for place, (name, path) in owners.items():
        role, request = roles[place], requests[path]
        partners = [owners[other][0] for other in role.partners if owners[other][1] == path]
        storage = _storage(name, role, partners, request, shapes[path], options.block_size)
        moments[path].append(Moment(name, path, storage, []))
    return Plan(state, fills, {path: sorted(group, key=lambda moment: moment.name) for path, group in moments.items()})


def _storage(
    name: str, role: Role, partners: list[str], request: Request, shape: tuple[int, ...], block: int
) -> Storage:
    width = request.width(name.rpartition("/")[2])
    if width == 32 or role.exact:
        return Storage(EXACT.name, str(width), shape, why=request.overruled_by if width == 32 else role.exact)
    if width in WHOLE and not role.signed and len(shape) > 1:
        return Storage(str(width), str(width), shape, block if WHOLE[str(width)].shares else 0)
    partners = [partner for partner in partners if request.width(partner.rpartition("/")[2]) not in WHOLE]
    asked = 4 if width in WHOLE else width  # as in lpmm, for first moments and vectors
    format = choose(asked, signed=role.signed, decay=role.decay, paired=bool(partners))
    if_fast = choose(asked, signed=role.signed, decay=0.5, paired=bool(partners))
    why = "signed" if isinstance(asked, int) and format.bits > asked else ""
    if format.bits > if_fast.bits or (asked == "fp8" and format != if_fast):
        why = "slow" if role.decay is not None else "unknown_decay"
    return Storage(format.name, str(width), shape, block * format.scaled, why, partners[0] if format.relative else "")


def _follow(state: Any, params: Any) -> Iterator[tuple[str, str]]:
    """Each float32 array of state that has a parameter's shape and ends in its path, as (moment, that path)."""
    weights = {keys: leaf for (keys, _), leaf in zip(_trees.entries(params), jax.tree.leaves(params))}
    for (keys, _), array in zip(_trees.entries(state), jax.tree.leaves(state)):
        for cut in range(len(keys) + 1):
            weight = weights.get(keys[cut:])
            if getattr(weight, "shape", None) == array.shape and math.prod(array.shape) > 1:
                if array.dtype == np.float32 and jax.typeof(weight).dtype in (np.float32, *HALVES):
                    yield _trees.name(keys[:cut]), _trees.name(keys[cut:])
                break


def _check_not_quantized(state: Any, params: Any) -> None:
    """Around an optimizer of ours, with no other state beside it, the options would have nothing to act on."""
    if holds_quantized(state):
        others = jax.tree.map(lambda node: None if is_quantized(node) else node, state, is_leaf=is_quantized)
        if not any(_follow(others, params)):
            raise TypeError("This optimizer's state is quantized already. Pass Optax's own, such as optax.adamw(1e-3).")


def _check_fields(requests: Mapping[str, Request], fields: set[str]) -> None:
    for path, request in requests.items():
        if isinstance(request.label, Mapping) and (unknown := request.label.keys() - fields):
            raise ValueError(
                f"bits for {path!r} names the moment {sorted(unknown)[0]!r}, but this optimizer has {sorted(fields)}. "
                "For rules by parameter, use by_path."
            )


def _roles(inner: optax.GradientTransformation, params: Any, state: Any, fills: dict[str, Any]) -> dict[str, Any]:
    """The role of each array in `fills`, by path. Partners are paths too."""
    params = jax.tree.map(lambda x: _type(jax.typeof(x)) if hasattr(x, "dtype") else x, params)
    grads = like_gradients(params)
    if not fills or (graph := _trace_update(inner, grads, state, params)) is None:
        return dict.fromkeys(fills, Role("untraced"))
    places = list(_trees.by_name(state))
    count = len([leaf for leaf in jax.tree.leaves(grads) if hasattr(leaf, "dtype")])
    old = dict(zip(places, graph.inputs[count:]))
    new = graph.outputs[len(graph.outputs) - len(places) :]
    weights = graph.inputs[count + len(places) :][: len(jax.tree.leaves(params))]
    update = Update(
        graph, set(graph.inputs[:count]), set(weights), graph.outputs[: -len(places)], dict(zip(old.values(), new))
    )
    roles = find_roles(update, {old[place]: fill for place, fill in fills.items()})
    names = {value: place for place, value in old.items()}
    return {names[value]: role._replace(partners=[names[i] for i in role.partners]) for value, role in roles.items()}  # type: ignore[arg-type]


def _trace_update(inner: optax.GradientTransformation, grads: Any, state: Any, params: Any) -> fusion.Graph | None:
    """Traces an update, with stand-ins for the extra arguments that it turns out to need."""

    def update(grads: Any, state: Any, params: Any, extra: dict[str, Any]) -> Any:
        return inner.update(widen(grads), state, widen(params), **extra)

    extra: dict[str, Any] = {}
    while True:
        try:
            return fusion.trace(update)(grads, state, params, extra)[0]
        except Exception as error:  # If the fault is the optimizer's own, its first real update will raise it.
            names = r"'(\w+)'" if re.search("missing .* argument", str(error)) else r"\w+_fn\b"
            if not (missing := set(re.findall(names, str(error)) or ["value"]) - extra.keys()):
                return None
            extra |= {name: _stand_in(name, grads) for name in missing}


def _stand_in(name: str, grads: Any) -> Any:
    if name.endswith("_fn"):
        return lambda params, **_: optax.tree.norm(params, squared=True)
    return grads if name == "grad" else jax.ShapeDtypeStruct((), np.float32)


def _type(aval: Any) -> jax.ShapeDtypeStruct:
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, manual_axis_type=aval.manual_axis_type)
