"""The optimizers that keep only a momentum."""

from __future__ import annotations

from typing import Literal, Unpack

import optax
import optax.contrib
from jax.typing import ArrayLike

from .._options import Options, StateOptions
from .._quantize import as_building_block, as_optimizer
from ._inject import injectable
from ._types import Mask, ScalarOrSchedule


@injectable
def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent, with its momentum in few bits.

    Args:
        learning_rate: The size of a step, or a schedule that gives it from the count of steps.
        momentum: The decay of the sum of the gradients, `trace`. With None there is no state to store.
        nesterov: Whether to step as if the momentum had taken this gradient twice.
        **options: Those of `quantize`, such as `bits` and `full_precision`. 16-bit weights are rounded stochastically.

    Returns:
        `optax.sgd` under `quantize`.

    Example:
        >>> import lowbit_optax as lowbit
        >>> tx = lowbit.sgd(0.1, momentum=0.9)
    """
    rule = optax.sgd(learning_rate, momentum, nesterov)
    return as_optimizer(rule, options)


@injectable
def lars(
    learning_rate: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = True,
    trust_coefficient: ArrayLike = 0.001,
    eps: ArrayLike = 0.0,
    trust_ratio_mask: Mask = True,
    momentum: ArrayLike = 0.9,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    """Momentum with each parameter's step scaled to that parameter's norm, and the momentum in few bits.

    Args:
        learning_rate: The size of a step, or a schedule that gives it from the count of steps.
        weight_decay: The share of each weight that is added to its gradient.
        weight_decay_mask: The parameters that decay: a tree of booleans, or a function from the parameters to one.
        trust_coefficient: The norm of a scaled gradient over that of its parameter.
        eps: Added to the gradient's norm before dividing by it.
        trust_ratio_mask: The parameters whose gradients are scaled, given in the same way.
        momentum: The decay of the sum of past steps, `trace`.
        nesterov: Whether to step as if the momentum had taken this gradient twice.
        **options: Those of `quantize`, such as `bits` and `full_precision`. 16-bit weights are rounded stochastically.

    Returns:
        `optax.lars` under `quantize`.

    Example:
        >>> import lowbit_optax as lowbit
        >>> tx = lowbit.lars(1.0, weight_decay=1e-4)
    """
    rule = optax.lars(
        learning_rate, weight_decay, weight_decay_mask, trust_coefficient, eps, trust_ratio_mask, momentum, nesterov
    )
    return as_optimizer(rule, options)


@injectable
def lion(
    learning_rate: ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.99,
    *,
    weight_decay: ScalarOrSchedule = 1e-3,
    mask: Mask | None = None,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    """Steps by the sign of a momentum, which is stored in few bits.

    At the default `b2` the momentum is too slow for 4 bits, and takes at least 8.

    Args:
        learning_rate: The size of a step, or a schedule that gives it from the count of steps.
        b1: The momentum's share, beside the gradient's, in the sum whose sign is the step.
        b2: The decay of the momentum, `mu`.
        weight_decay: The share of each weight that a step takes away, times the learning rate.
        mask: The parameters that decay: a tree of booleans, or a function from the parameters to one.
        **options: Those of `quantize`, such as `bits` and `full_precision`. 16-bit weights are rounded stochastically.

    Returns:
        `optax.lion` under `quantize`.

    Example:
        >>> import lowbit_optax as lowbit
        >>> tx = lowbit.lion(1e-4, weight_decay=0.1)
    """
    rule = optax.lion(learning_rate, b1, b2, weight_decay=weight_decay, mask=mask)
    return as_optimizer(rule, options)


@injectable
def scale_by_lion(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.99,
    *,
    mode: Literal["hard", "smooth", "refined"] = "hard",
    smooth_beta: float = 1.0,
    **options: Unpack[StateOptions],
) -> optax.GradientTransformationExtraArgs:
    """Lion's direction, with no learning rate, and its momentum in few bits.

    Args:
        b1: The momentum's share, beside the gradient's, in the sum whose sign is the step.
        b2: The decay of the momentum, `mu`.
        mode: What is taken of the sum: its sign, its tanh for "smooth", or for "refined" the sum clipped to 1.
        smooth_beta: Multiplies the sum under the tanh.
        **options: Those of `quantize`, but for `weight_rounding`.

    Returns:
        `optax.scale_by_lion` under `quantize`.

    Example:
        >>> import lowbit_optax as lowbit, optax
        >>> tx = optax.chain(lowbit.scale_by_lion(), optax.scale(-1e-4))
    """
    rule = optax.scale_by_lion(b1, b2, mode=mode, smooth_beta=smooth_beta)
    return as_building_block(rule, options)


@injectable
def trace(
    decay: ArrayLike,
    nesterov: bool = False,
    **options: Unpack[StateOptions],
) -> optax.GradientTransformationExtraArgs:
    """A decaying sum of the updates, stored in few bits.

    Args:
        decay: The share of the sum that is left after a step.
        nesterov: Whether to step as if the momentum had taken this gradient twice.
        **options: Those of `quantize`, but for `weight_rounding`.

    Returns:
        `optax.trace` under `quantize`.

    Example:
        >>> import lowbit_optax as lowbit, optax
        >>> tx = optax.chain(lowbit.trace(0.9), optax.scale(-0.1))
    """
    rule = optax.trace(decay, nesterov)
    return as_building_block(rule, options)
