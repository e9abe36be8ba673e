"""Wraps any Optax transformation so that its state is stored in few bits."""

import dataclasses
from collections.abc import Collection
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import optax

from .. import fusion, trees
from ..formats import EXACT
from ..trees import PyTree
from ._checks import check_transformation
from ._handover import KEY, our_parts
from ._initial import initial_state
from ._options import Config, Options, StateOptions
from ._plan import make_plan
from ._rounding import Rounding, RoundWeightsState, is_half
from ._state import QuantizedState, is_quantized
from ._update import update_moments


def quantize(inner: optax.GradientTransformation, **options: Unpack[Options]) -> optax.GradientTransformationExtraArgs:
    """`inner` with its per-parameter state stored in few bits.

    Averages of gradients and of their squares are quantized. Copies of the weights, and state whose role the trace of
    `inner.update` does not show, stay exact; `summary` says which.

    Args:
        inner: Any Optax transformation. Extra arguments to `update` are passed on to it.
        **options: Any of the following.

            bits: 2, 4, 8 (the default), 16, 32, "fp8", "bfloat16", "rank1" or "factored"; a dict of them by Optax's
                name for the moment, such as `{"mu": 4, "nu": 8}`; or a function from the parameters to a tree of
                those, such as `by_path` returns.
            full_precision: The parameters whose state stays float32: globs on the `/`-joined path, or an Optax mask.
            min_size: Parameters with fewer elements keep float32 state. The default is 4096.
            block_size: Elements that share a scale: a multiple of 8, by default 128.
            offload: Whether the state lives in host memory between steps.
            weight_rounding: For 16-bit weights, "stochastic", "kahan", "residual8" or "nearest". Under `step` the
                default is "stochastic". `update` rounds only if asked, as `inner` may not be a whole optimizer.
            implementation: "xla", "cpu", "pallas" or "triton" to force a back end. By default, the fastest that works.

    Returns:
        A transformation whose state is a `QuantizedState`.

    Example:
        >>> import lowbit_optax as lowbit, optax
        >>> tx = lowbit.quantize(optax.adabelief(1e-3), bits=4)
    """
    check_transformation(inner, "quantize takes (tx)")
    return _wrap(inner, Config.of(options), complete=False)


def as_optimizer(rule: optax.GradientTransformation, options: Options) -> optax.GradientTransformationExtraArgs:
    """`quantize` for a rule that is known to give the final update, so that weights can be rounded."""
    return _wrap(rule, Config.of(options), complete=True)


def as_building_block(
    rule: optax.GradientTransformation, options: StateOptions
) -> optax.GradientTransformationExtraArgs:
    """`quantize` for a rule that is known not to."""
    if "weight_rounding" in options:
        raise TypeError("A building block is no whole optimizer, and cannot round. End the chain with round_weights.")
    return _wrap(rule, Config.of(options), complete=False)


def planned_as(
    tx: optax.GradientTransformation, first: optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """`tx` with the formats that suit `first`, which is the same optimizer with plain numbers for hyperparameters."""
    return dataclasses.replace(tx.init.__self__, planned=first.init.__self__.inner).transformation()


def _wrap(
    inner: optax.GradientTransformation, config: Config, *, complete: bool
) -> optax.GradientTransformationExtraArgs:
    rounding = Rounding.of(config.weight_rounding, config.offload, complete=complete)
    if isinstance(inner, optax.GradientTransformation):
        inner = optax.with_extra_args_support(inner)
    return Quantizer(inner, config, rounding).transformation()


@dataclasses.dataclass(frozen=True, eq=False)
class Quantizer:
    """The `init` and `update` of `inner` with its state in few bits.

    `planned` is the same rule as `inner` with plain numbers for hyperparameters, where `inner` has arrays.
    """

    inner: optax.GradientTransformation
    config: Config
    rounding: Rounding
    planned: optax.GradientTransformation | None = None

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self.init, self.update)

    def init(self, params: PyTree) -> QuantizedState:
        if type(params).__name__ == "_ParamsPlaceholder":
            # optax.tree.map_params is asking which parts are trees of parameters. Our two dictionaries are not.
            return QuantizedState(jnp.zeros(()), self.inner.init(params), jnp.zeros(()), jnp.zeros(()))  # type: ignore[arg-type]
        plan = make_plan(self.inner, self.config, params, self.planned)
        state = initial_state(self.inner, plan, self.config, params)
        _check_rounding_is_outside(state.inner, self.rounding, params)
        return state._replace(residuals=self.rounding.init(params))

    def update(
        self, updates: PyTree, state: QuantizedState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, QuantizedState]:
        if not is_quantized(state):
            raise TypeError(
                f"Expected the QuantizedState that init returns, not a {type(state).__name__}. "
                "lowbit.import_state converts the state of a plain Optax optimizer."
            )
        paths = self.rounding.to_round_now(updates, state.residuals, params)
        if _is_plain_optax(self.config, self.rounding, state, updates if params is None else params):
            return self._advance(updates, state, params, extra, paths, use_kernels=False)
        return fusion.fuse(self._advance, takes_gradients=True)(updates, state, params, extra, paths)

    def _advance(
        self,
        grads: PyTree,
        state: QuantizedState,
        params: PyTree,
        extra: dict[str, Any],
        paths: Collection[str],
        use_kernels: bool = True,
    ) -> tuple[PyTree, QuantizedState]:
        is_adjustable = self.planned is not None
        updates, new = update_moments(self.inner, self.config, grads, state, params, extra, use_kernels, is_adjustable)
        updates, residuals = self.rounding.apply(updates, grads, state.residuals, params, paths, state.dither_step)
        return updates, new._replace(dither_step=state.dither_step + 1, residuals=residuals)


def _check_rounding_is_outside(inner_state: PyTree, rounding: Rounding, params: PyTree) -> None:
    """The wrapped optimizer sees float32 weights, so a `round_weights` in it would do nothing."""
    if not rounding.is_asked_for and any(isinstance(part, RoundWeightsState) for part in our_parts(inner_state)):
        for path, weight in trees.by_name(params).items():
            if is_half(weight):
                raise ValueError(
                    f"Inside quantize, round_weights cannot round the 16-bit weight {path!r}. "
                    "Give its mode to quantize as weight_rounding."
                )


def _is_plain_optax(options: Config, rounding: Rounding, state: QuantizedState, weights: PyTree) -> bool:
    """Whether there is nothing to decode, move or round, so that the result can be Optax's to the last bit."""
    if options.bits != 32 or options.offload or options.implementation or jax.tree.leaves(state.residuals):
        return False
    is_rounded = rounding.mode != "nearest" or (KEY in state.residuals and not rounding.is_asked_for)
    if is_rounded and any(map(is_half, jax.tree.leaves(weights))):
        return False
    return all(f" format={EXACT.name} " in key for groups in state.scales.values() for key in groups)
