"""An update and its application in one pass over memory."""

from collections.abc import Mapping
from typing import Any

import optax

from ..trees import PyTree
from ._accumulate import accumulator_of
from ._apply import update_and_apply


def step(
    tx: optax.GradientTransformation, grads: PyTree, state: PyTree, params: PyTree, **extra: Any
) -> tuple[PyTree, PyTree]:
    """`tx.update` and then `optax.apply_updates`, fused so that the updates never reach memory.

    If `tx` has one of our transformations anywhere in it, 16-bit weights are rounded once, after the whole of it.

    Under `jax.jit`, donate `params` and `state` and both are written in place. Take them in the order that they are
    returned, `params` first: JAX pairs donated arrays with results by shape, and a crossed pair costs a copy.

    Args:
        tx: Any Optax transformation. The elementwise parts of a chain join the kernel.
        grads: The gradients.
        state: The state of `tx`.
        params: The parameters.
        **extra: Passed on to `tx.update`.

    Returns:
        The new parameters and the new state.

    Example:
        >>> import jax.numpy as jnp, lowbit_optax as lowbit
        >>> tx, params = lowbit.adamw(1e-3), {"w": jnp.ones((64, 128))}
        >>> params, state = lowbit.step(tx, {"w": jnp.ones((64, 128))}, tx.init(params), params)
    """
    if isinstance(tx, Mapping) or not hasattr(tx, "update"):
        raise TypeError(f"step takes (tx, grads, state, params), but its first argument is a {type(tx).__name__}.")
    if accumulator := accumulator_of(tx):
        return accumulator.step_if_due(grads, accumulator.add(state, grads), params, extra)
    return update_and_apply(params, state, grads, extra, tx.update)
