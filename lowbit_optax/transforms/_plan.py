"""Decides, once, how each array of an optimizer's state is stored."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import optax

from .. import trees
from ..formats import EXACT, choose
from ..formats.whole import WHOLE
from ..roles import Role, read
from ..trees import PyTree
from ._options import Config, Request
from ._placement import whole_shape
from ._state import SHARED, Moment, Storage, holds_quantized, is_quantized
from ._survey import Owner, abstract, followers, like_gradients, may_be_moment, owners, survey, widen

# A running maximum keeps every upward error of what feeds it, and its own errors never decay. Encoding an unscaled
# float again does not change it.
_PEAK_FORMATS = {"maximum": "bfloat16", "feeds_maximum": "log16"}
# In place of the formats that a slow average is lost in, where the user can raise the decay at any step.
_FOR_ANY_DECAY = dict.fromkeys(("ratio2", "ratio4", "fp8_ratio"), "ratio8")
_FOR_ANY_DECAY |= dict.fromkeys(("signed2", "signed4", "fp8"), "signed8")


class Plan(NamedTuple):
    """An optimizer's state before any of it exists.

    Attributes:
        inner: The types of the wrapped optimizer's state.
        fills: By path in that state, the constant that each array starts as, or None.
        moments: The arrays that the options apply to, as yet with no contents.
    """

    inner: PyTree
    fills: dict[str, Any]
    moments: list[Moment]


def make_plan(
    inner: optax.GradientTransformation, options: Config, params: PyTree, planned: optax.GradientTransformation | None
) -> Plan:
    """`planned` is the same rule with the first values of the hyperparameters, where `inner` has adjustable ones."""
    start, grads = read(lambda params: inner.init(widen(params)), params), like_gradients(params)
    state = jax.tree.map(abstract, start.shapes)
    _check_not_quantized(state, grads)
    arrays, weights = trees.by_name(state), trees.by_name(grads)
    fills = {place: x.value for place, x in trees.by_name(start.outputs).items()}
    starts = {place: fills[place] for place in arrays if may_be_moment(arrays[place])}
    roles = survey(planned or inner, params, state, starts)
    as_run = survey(inner, params, state, starts) if planned else {}
    adjustable = {place for place, role in as_run.items() if role.decay is None}
    owned = owners(state, grads, roles)

    sizes = {path: math.prod(whole_shape(x)) for path, x in weights.items() if getattr(x, "shape", ())}
    sizes[SHARED] = sum(sizes.values())
    requests = options.requests(grads, {owner.path: sizes.get(owner.path, 1) for owner in owned.values()})
    _check_fields(requests, {_field(owner) for owner in owned.values()})

    def shape_of(place: str) -> tuple[int, ...]:
        path, shape = owned[place].path, arrays[place].shape
        return whole_shape(weights[path]) if getattr(weights.get(path), "shape", None) == shape else shape

    moments = []
    for place, owner in owned.items():
        role, request, shape = roles[place], requests[owner.path], shape_of(place)
        alike = [other for other in role.partners if other in owned and shape_of(other) == shape]
        partners = [owned[other] for other in alike if owned[other].path == owner.path]
        storage = _storage(owner, role, partners, request, shape, options.block_size)
        if place in adjustable and storage.format in _FOR_ANY_DECAY:
            storage = storage._replace(format=_FOR_ANY_DECAY[storage.format], why="adjustable")
        if not owner.follows:
            storage = storage._replace(of=sizes[owner.path], at=place)
        moments.append(Moment(owner.name, owner.path, storage, []))
    plan = Plan(state, fills, sorted(moments, key=lambda moment: moment.name))
    _warn_if_useless(plan, options, sizes[SHARED], roles)
    return plan


def _field(owner: Owner) -> str:
    return owner.name.rpartition("/")[2]


def _storage(
    owner: Owner, role: Role, partners: list[Owner], request: Request, shape: tuple[int, ...], block: int
) -> Storage:
    width = request.width(_field(owner))
    if width == 32 or role.exact:
        return Storage(EXACT.name, str(width), shape, why=request.overruled_by if width == 32 else role.exact)
    if width in WHOLE and not role.signed and len(shape) > 1:
        return Storage(str(width), str(width), shape, block if WHOLE[str(width)].shares else 0)
    asked = 4 if width in WHOLE else width  # as in lpmm, for first moments and vectors
    if role.peak and width != "bfloat16":
        # The block is kept even if the format has no scales, so that the key still shows which options were given.
        return Storage(_PEAK_FORMATS[role.peak], str(width), shape, block, "" if width == 16 else role.peak)
    over = next((partner.name for partner in partners if request.width(_field(partner)) not in WHOLE), "")
    format = choose(asked, signed=role.signed, decay=role.decay, paired=bool(over), linear=role.linear)
    if_fast = choose(asked, signed=role.signed, decay=0.5, paired=bool(over), linear=role.linear)
    why = "signed" if isinstance(asked, int) and format.bits > asked else ""
    if format.bits > if_fast.bits or (asked == "fp8" and format != if_fast):
        why = "slow" if role.decay is not None else "unknown_decay"
    return Storage(format.name, str(width), shape, block * format.scaled, why, over if format.relative else "")


def _check_not_quantized(state: PyTree, params: PyTree) -> None:
    """Around an optimizer of ours, with no other state beside it, the options would have nothing to act on."""
    if holds_quantized(state):
        others = jax.tree.map(lambda node: None if is_quantized(node) else node, state, is_leaf=is_quantized)
        if not any(followers(others, params)):
            raise TypeError("This optimizer's state is quantized already. Pass Optax's own, such as optax.adamw(1e-3).")


def _check_fields(requests: Mapping[str, Request], fields: set[str]) -> None:
    for path, request in requests.items():
        if isinstance(request.label, Mapping) and (unknown := request.label.keys() - fields):
            raise ValueError(
                f"bits for {path!r} names the moment {sorted(unknown)[0]!r}, but this optimizer has {sorted(fields)}. "
                "For rules by parameter, use by_path."
            )


def _warn_if_useless(plan: Plan, options: Config, weights: int, roles: Mapping[str, Role]) -> None:
    """A state is large if it has an element for every second weight, not counting what the options keep in 32 bits."""
    if options.bits == 32 or holds_quantized(plan.inner) or any(m.storage.format != EXACT.name for m in plan.moments):
        return
    excused = {m.place for m in plan.moments if m.storage.bits == "32" and m.storage.why != "shared"}
    left = {
        place: array.size
        for place, array in trees.by_name(plan.inner).items()
        if place in roles and place not in excused and array.size >= max(options.min_size, Config.min_size)
    }
    if left and sum(left.values()) >= weights / 2:
        warnings.warn(
            f"quantize stores none of this optimizer's state in few bits: it cannot show that rounding is safe for "
            f"{max(left, key=left.__getitem__)!r} or any other array. lowbit.summary(state) gives the reasons.",
            stacklevel=4,
        )
