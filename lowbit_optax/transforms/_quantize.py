"""Wraps any Optax transformation so that its state is stored in few bits."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from .. import fusion, trees
from ..formats import EXACT
from ._handover import KEY, our_parts
from ._initial import initial_state
from ._options import Config
from ._plan import make_plan
from ._rounding import Rounding, RoundWeightsState, is_half
from ._state import QuantizedState, is_quantized
from ._update import update_moments


def quantize(inner: optax.GradientTransformation, **options: Any) -> optax.GradientTransformationExtraArgs:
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
    chosen = Config(**options)
    return wrap(inner, chosen, Rounding.of(chosen.weight_rounding, chosen.offload, complete=False))


def wrap(
    inner: optax.GradientTransformation,
    options: Config,
    rounding: Rounding,
    planned: optax.GradientTransformation | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`planned` is the same rule as `inner` with plain numbers for hyperparameters, where `inner` has arrays."""
    if not (callable(getattr(inner, "init", None)) and callable(getattr(inner, "update", None))):
        raise TypeError(f"quantize takes an Optax transformation such as optax.adam(1e-3), not {inner!r}.")
    if isinstance(inner, optax.GradientTransformation):
        inner = optax.with_extra_args_support(inner)

    def init(params: Any) -> QuantizedState:
        if type(params).__name__ == "_ParamsPlaceholder":
            # optax.tree.map_params is asking which parts are trees of parameters. Our two dictionaries are not.
            return QuantizedState(jnp.zeros(()), inner.init(params), jnp.zeros(()), jnp.zeros(()))  # type: ignore[arg-type]
        plan = make_plan(inner, options, params, planned)
        state = initial_state(inner, plan, options, params)
        _check_rounding_is_outside(state.inner, rounding, params)
        return state._replace(residuals=rounding.init(params))

    def advance(
        grads: Any, state: QuantizedState, params: Any, extra: Any, paths: Any, use_kernels: bool = True
    ) -> Any:
        updates, new = update_moments(inner, options, grads, state, params, extra, use_kernels, planned is not None)
        updates, residuals = rounding.apply(updates, grads, state.residuals, params, paths, state.dither_step)
        return updates, new._replace(dither_step=state.dither_step + 1, residuals=residuals)

    fused = fusion.fuse(advance, takes_gradients=True)

    def update(updates: Any, state: QuantizedState, params: Any = None, **extra: Any) -> tuple[Any, QuantizedState]:
        if not is_quantized(state):
            raise TypeError(
                f"Expected the QuantizedState that init returns, not a {type(state).__name__}. "
                "lowbit.import_state converts the state of a plain Optax optimizer."
            )
        paths = rounding.to_round_now(updates, state.residuals, params)
        if _is_plain_optax(options, rounding, state, updates if params is None else params):
            return advance(updates, state, params, extra, paths, use_kernels=False)
        return fused(updates, state, params, extra, paths)

    return optax.GradientTransformationExtraArgs(init, update)


def _check_rounding_is_outside(inner_state: Any, rounding: Rounding, params: Any) -> None:
    """The wrapped optimizer sees float32 weights, so a `round_weights` in it would do nothing."""
    if not rounding.is_asked_for and any(isinstance(part, RoundWeightsState) for part in our_parts(inner_state)):
        for path, weight in trees.by_name(params).items():
            if is_half(weight):
                raise ValueError(
                    f"Inside quantize, round_weights cannot round the 16-bit weight {path!r}. "
                    "Give its mode to quantize as weight_rounding."
                )


def _is_plain_optax(options: Config, rounding: Rounding, state: QuantizedState, weights: Any) -> bool:
    """Whether there is nothing to decode, move or round, so that the result can be Optax's to the last bit."""
    if options.bits != 32 or options.offload or options.implementation or jax.tree.leaves(state.residuals):
        return False
    is_rounded = rounding.mode != "nearest" or (KEY in state.residuals and not rounding.is_asked_for)
    if is_rounded and any(map(is_half, jax.tree.leaves(weights))):
        return False
    return all(f" format={EXACT.name} " in key for groups in state.scales.values() for key in groups)
