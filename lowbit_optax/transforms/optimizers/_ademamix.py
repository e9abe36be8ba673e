"""AdEMAMix, and the warm-up schedules of its paper (arXiv 2409.03137)."""

from __future__ import annotations

from typing import Unpack

import jax
import jax.numpy as jnp
import optax
import optax.contrib
from jax.typing import ArrayLike

from .._options import Options, StateOptions
from .._quantize import as_building_block, as_optimizer
from ._inject import injectable
from ._types import Mask, ScalarOrSchedule


@injectable
def ademamix(
    learning_rate: ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    b3: ScalarOrSchedule = 0.9999,
    alpha: ScalarOrSchedule = 5.0,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    *,
    weight_decay: ArrayLike = 0.0,
    mask: Mask | None = None,
    t_alpha: ArrayLike | None = None,
    t_beta3: ArrayLike | None = None,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    """AdamW with a second, slow average of the gradients, and its three moments in few bits.

    The slow average would be lost in 4 bits, so it takes at least 8.

    Args:
        learning_rate: The size of a step, or a schedule that gives it from the count of steps.
        b1: The decay of the fast average of the gradients.
        b2: The decay of the average of their squares, `nu`.
        b3: The decay of the slow average of the gradients.
        alpha: The slow average's weight in the update, where the fast one's is 1.
        eps: Added to the root of `nu`, so that nothing is divided by zero.
        eps_root: Added to `nu` under the root. Derivatives through the optimizer need it.
        weight_decay: The share of each weight that a step takes away, times the learning rate.
        mask: The parameters that decay: a tree of booleans, or a function from the parameters to one.
        t_alpha: The steps over which `alpha` rises from 0.
        t_beta3: The steps over which `b3` rises from `b1`.
        **options: Those of `quantize`, such as `bits` and `full_precision`. 16-bit weights are rounded stochastically.

    Returns:
        `optax.contrib.ademamix` under `quantize`.

    Example:
        >>> import lowbit_optax as lowbit
        >>> tx = lowbit.ademamix(1e-3, t_alpha=10_000, t_beta3=10_000)
    """
    b3, alpha = _warmed_b3(b1, b3, t_beta3), _warmed_alpha(alpha, t_alpha)
    rule = optax.contrib.ademamix(learning_rate, b1, b2, b3, alpha, eps, eps_root, weight_decay=weight_decay, mask=mask)
    return as_optimizer(rule, options)


@injectable
def scale_by_ademamix(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    b3: ScalarOrSchedule = 0.9999,
    alpha: ScalarOrSchedule = 6.0,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    *,
    t_alpha: ArrayLike | None = None,
    t_beta3: ArrayLike | None = None,
    **options: Unpack[StateOptions],
) -> optax.GradientTransformationExtraArgs:
    """AdEMAMix's direction, with no learning rate, and its three moments in few bits.

    Args:
        b1: The decay of the fast average of the gradients.
        b2: The decay of the average of their squares, `nu`.
        b3: The decay of the slow average of the gradients.
        alpha: The slow average's weight in the update, where the fast one's is 1.
        eps: Added to the root of `nu`, so that nothing is divided by zero.
        eps_root: Added to `nu` under the root. Derivatives through the optimizer need it.
        t_alpha: The steps over which `alpha` rises from 0.
        t_beta3: The steps over which `b3` rises from `b1`.
        **options: Those of `quantize`, but for `weight_rounding`.

    Returns:
        `optax.contrib.scale_by_ademamix` under `quantize`.

    Example:
        >>> import lowbit_optax as lowbit, optax
        >>> tx = optax.chain(lowbit.scale_by_ademamix(), optax.scale(-1e-3))
    """
    b3, alpha = _warmed_b3(b1, b3, t_beta3), _warmed_alpha(alpha, t_alpha)
    rule = optax.contrib.scale_by_ademamix(b1, b2, b3, alpha, eps, eps_root)
    return as_building_block(rule, options)


def _warmed_alpha(alpha: ScalarOrSchedule, steps: ArrayLike | None) -> ScalarOrSchedule:
    if steps is None:
        return alpha
    final = _to_warm_up("t_alpha", steps, alpha)
    return lambda count: final * _progress(count, steps)


def _warmed_b3(b1: ArrayLike, b3: ScalarOrSchedule, steps: ArrayLike | None) -> ScalarOrSchedule:
    if steps is None:
        return b3
    final = _to_warm_up("t_beta3", steps, b3)

    def schedule(count: jax.Array) -> jax.Array:
        done = _progress(count, steps)  # The half-life, which goes as 1 / log(b), grows linearly.
        return jnp.where(done < 1, jnp.exp(1 / ((1 - done) / jnp.log(b1) + done / jnp.log(final))), final)

    return schedule


def _to_warm_up(name: str, steps: ArrayLike, value: ScalarOrSchedule) -> ArrayLike:
    if callable(value) or (isinstance(steps, int | float) and steps < 0):
        raise ValueError(f"{name} must be a number of steps, and cannot warm up what is already a schedule.")
    return value


def _progress(count: jax.Array, steps: ArrayLike) -> jax.Array:
    return jnp.minimum((count + 1) / jnp.maximum(steps, 1), 1)
