"""Gradient accumulation, with the running mean in few bits."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, Unpack

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike

from .. import fusion, trees
from ..formats import EXACT
from ..trees import PyTree
from ._apply import update_and_apply
from ._checks import check_transformation
from ._initial import initial_state
from ._moments import Parameter
from ._names import boxed_like
from ._options import Config, StorageOptions, check_choice, is_integer
from ._placement import split_like, whole_shape
from ._plan import Plan
from ._state import Moment, QuantizedState, Storage, is_quantized, read_groups, write_moments
from ._survey import abstract, followers, like_gradients, widen
from ._update import keep_type, load_moments


def accumulate(
    tx: optax.GradientTransformation,
    every: int | Callable[[jax.Array], ArrayLike],
    *,
    bits: Literal[8, 16, 32] = 16,
    **options: Unpack[StorageOptions],
) -> optax.GradientTransformationExtraArgs:
    """What `optax.MultiSteps(tx, every)` computes, with the mean of the gradients in few bits.

    `tx` runs only on the steps that emit. Put it outermost, with any clipping or `apply_if_finite` inside it: the other
    steps then leave the weights unread, and `step_in_backward` needs no second pass.

    Args:
        tx: Any Optax transformation.
        every: The number of gradients in each mean, or a schedule that gives it from the count of `tx`'s steps.
        bits: The width of the mean.
        **options: How it is stored, as in `quantize`. `block_size` is by default that of `tx`.

    Returns:
        A transformation whose state is an `optax.MultiStepsState`, with a `QuantizedState` for its `acc_grads`.

    Example:
        >>> import lowbit_optax as lowbit, optax
        >>> tx = lowbit.accumulate(optax.chain(optax.clip_by_global_norm(1.0), lowbit.adamw(3e-4)), 8, bits=8)
    """
    check_transformation(tx, "accumulate takes (tx, every)")
    check_choice("bits", bits, (8, 16, 32))
    if not callable(every) and (not is_integer(every) or every < 1):
        raise ValueError(f"every must be a whole number of at least 1, or a schedule, not {every!r}.")
    if "weight_rounding" in options:
        raise TypeError("accumulate does not round weights. Give weight_rounding to the optimizer inside it.")
    config = dataclasses.replace(Config.of(options), bits=bits)
    inner = optax.with_extra_args_support(tx) if isinstance(tx, optax.GradientTransformation) else tx
    accumulator = Accumulator(inner, every, config, follows_blocks="block_size" not in options)
    return optax.GradientTransformationExtraArgs(accumulator.init, accumulator.update)


def accumulator_of(tx: optax.GradientTransformation) -> "Accumulator | None":
    """What `accumulate` made `tx` from, if it did."""
    owner = getattr(tx.update, "__self__", None)
    return owner if isinstance(owner, Accumulator) else None


@dataclasses.dataclass(frozen=True, eq=False)
class Accumulator:
    """The parts of `accumulate`. With `follows_blocks` the mean has `inner`'s blocks, so one kernel reads both."""

    inner: optax.GradientTransformation
    every: int | Callable[[jax.Array], ArrayLike]
    config: Config
    follows_blocks: bool

    def init(self, params: PyTree) -> optax.MultiStepsState:
        state = self.inner.init(params)
        mean = _initial_mean(self._config(state), like_gradients(params))
        return optax.MultiStepsState(jnp.zeros((), np.int32), jnp.zeros((), np.int32), state, mean, ())

    def update(
        self, updates: PyTree, state: optax.MultiStepsState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, optax.MultiStepsState]:
        state = self.add(state, updates)
        from_mean = _FromMean(self.inner, self._config(state.inner_opt_state), _dtypes(updates))

        @fusion.fuse
        def emit(inner: PyTree, mean: QuantizedState, params: PyTree, extra: dict[str, Any]) -> PyTree:
            updates, (inner, _) = from_mean.update(None, (inner, mean), params, **extra)
            return inner, updates

        def due(inner: PyTree) -> PyTree:
            return emit(inner, state.acc_grads, params, extra)

        zeros = optax.tree.zeros_like(jax.eval_shape(due, state.inner_opt_state)[1])
        inner, updates = _cond(state.mini_step == 0, due, lambda inner: (inner, zeros), state.inner_opt_state)
        return updates, state._replace(inner_opt_state=inner)

    def add(self, state: optax.MultiStepsState, grads: PyTree) -> optax.MultiStepsState:
        """The state with `grads` in its mean. If that completes the mean, `mini_step` is back at 0."""
        if not is_quantized(getattr(state, "acc_grads", None)):
            raise TypeError(
                f"Expected the state that accumulate's init returns, not a {type(state).__name__} without its mean. "
                "lowbit.import_state converts the state of optax.MultiSteps."
            )
        every = self.every(state.gradient_step) if callable(self.every) else self.every
        is_last = state.mini_step + 1 >= every
        return state._replace(
            mini_step=jnp.where(is_last, 0, state.mini_step + 1),
            gradient_step=jnp.where(is_last, optax.safe_increment(state.gradient_step), state.gradient_step),
            acc_grads=_add(state.acc_grads, grads, state.mini_step, _Static(self._config(state.inner_opt_state))),
        )

    def step_if_due(
        self, like: PyTree, state: optax.MultiStepsState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, optax.MultiStepsState]:
        """What is left of a step after `add`. `like` has the types of the gradients."""
        from_mean = _FromMean(self.inner, self._config(state.inner_opt_state), _dtypes(like))

        def due(params: PyTree, inner: PyTree) -> PyTree:
            params, (inner, _) = update_and_apply(params, (inner, state.acc_grads), None, extra, from_mean.update)
            return params, inner

        params, inner = _cond(state.mini_step == 0, due, lambda *kept: kept, params, state.inner_opt_state)
        return params, state._replace(inner_opt_state=inner)

    def _config(self, inner_state: PyTree) -> Config:
        ours = filter(is_quantized, jax.tree.leaves(inner_state, is_leaf=is_quantized))
        keys = (key for state in ours if self.follows_blocks for groups in state.scales.values() for key in groups)
        blocks = filter(None, (Storage.parse(key, trees.ROOT).block for key in keys))
        return dataclasses.replace(self.config, block_size=next(blocks, self.config.block_size))


@dataclasses.dataclass(frozen=True)
class _Static:
    """Options may hold masks, which have no hash. `fuse` compares their contents by itself."""

    config: Config = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True, eq=False)
class _FromMean:
    """`inner` with the stored mean for its gradients, which have `dtypes`. Its state is `inner`'s, and that mean."""

    inner: optax.GradientTransformation
    config: Config
    dtypes: list[np.dtype]

    def update(self, _: None, state: PyTree, params: PyTree, **extra: Any) -> tuple[PyTree, PyTree]:
        old, mean = state
        values, weights = trees.by_name(mean.inner), trees.by_name(params)
        groups = read_groups(mean)
        for group in groups:
            values |= split_like(Parameter(group, self.config).load(), weights.get(group[0].path))
        values = dict(zip(values, map(jnp.astype, values.values(), self.dtypes)))
        grads = boxed_like(mean.inner, values, groups, params)
        updates, new = self.inner.update(grads, old, params, **extra)
        return updates, (jax.tree.map(keep_type, old, new), mean)


def _cond(condition: jax.Array, yes: Callable[..., Any], no: Callable[..., Any], *operands: PyTree) -> Any:
    """Outside `jit`, `lax.cond` would compile both sides at every call."""
    if isinstance(condition, jax.core.Tracer):
        return lax.cond(condition, yes, no, *operands)
    return (yes if condition else no)(*operands)


def _dtypes(grads: PyTree) -> list[np.dtype]:
    return [jnp.result_type(x) for x in jax.tree.leaves(grads)]


def _initial_mean(config: Config, params: PyTree) -> QuantizedState:
    zeros = optax.GradientTransformation(optax.tree.zeros_like, None)
    types = jax.tree.map(lambda x: abstract(jax.typeof(x)), jax.eval_shape(lambda x: zeros.init(widen(x)), params))
    weights = trees.by_name(params)
    shapes = {owner.path: whole_shape(weights[owner.path]) for _, owner in followers(types, params)}
    moments = []
    for path, request in config.requests(params, {path: math.prod(shape) for path, shape in shapes.items()}).items():
        width = request.width(trees.ROOT)
        exact = Storage(EXACT.name, str(width), shapes[path], why=request.overruled_by)
        storage = exact if width == 32 else exact._replace(format=f"mean{width}", block=config.block_size)
        moments.append(Moment(trees.ROOT, path, storage, []))
    return initial_state(zeros, Plan(types, dict.fromkeys(weights, 0.0), moments), config, params)


@fusion.fuse
def _add(mean: QuantizedState, grads: PyTree, count: jax.Array, options: _Static) -> QuantizedState:
    parameters, old = load_moments(options.config, grads, mean, None)

    def added(old: jax.Array, gradient: jax.Array) -> jax.Array:
        # The first gradient takes the last mean's place, so that nothing has to clear it.
        new = jnp.where(count == 0, gradient, old + (gradient - old) / (count + 1).astype(old.dtype))
        return keep_type(old, new)

    new = {path: added(old[path], gradient) for path, gradient in trees.by_name(widen(grads)).items()}
    stored = []
    for parameter in parameters:
        stored += parameter.put_away(parameter.store(new, mean.dither_step))
    inner = trees.with_leaves(mean.inner, map(new.get, old))
    return write_moments(mean, inner, stored)._replace(dither_step=mean.dither_step + 1)
