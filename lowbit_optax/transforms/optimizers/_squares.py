"""The optimizers that divide the gradient itself by the root of its past squares."""

from __future__ import annotations

from typing import Unpack

import optax
import optax.contrib
from jax.typing import ArrayLike

from .._options import Options, StateOptions
from .._quantize import as_building_block, as_optimizer
from ._inject import injectable
from ._types import ScalarOrSchedule


@injectable
def adagrad(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    """Divides each gradient by the root of the sum of all its squares so far, which is stored in few bits.

    Args:
        learning_rate: The size of a step, or a schedule that gives it from the count of steps.
        initial_accumulator_value: What the sum starts from.
        eps: Added to the sum under the root.
        **options: Those of `quantize`, such as `bits` and `full_precision`. 16-bit weights are rounded stochastically.

    Returns:
        `optax.adagrad` under `quantize`.

    Example:
        >>> import lowbit_optax as lowbit
        >>> tx = lowbit.adagrad(0.1)
    """
    rule = optax.adagrad(learning_rate, initial_accumulator_value, eps)
    return as_optimizer(rule, options)


@injectable
def rmsprop(
    learning_rate: ScalarOrSchedule,
    decay: ArrayLike = 0.9,
    eps: ArrayLike = 1e-8,
    initial_scale: ArrayLike = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    """Divides each gradient by the root of its average square, with the averages in few bits.

    Args:
        learning_rate: The size of a step, or a schedule that gives it from the count of steps.
        decay: The decay of the average of the squared gradients, `nu`.
        eps: Keeps the divisor above zero.
        initial_scale: What `nu` starts from.
        eps_in_sqrt: Whether `eps` is added under the root, or to it.
        centered: Whether to divide by the deviation instead. Its two averages nearly cancel, so they stay exact.
        momentum: The decay of the sum of past steps, `trace`. With None there is no such sum.
        nesterov: Whether to step as if the momentum had taken this gradient twice.
        bias_correction: Whether to make up for the averages starting from zero.
        **options: Those of `quantize`, such as `bits` and `full_precision`. 16-bit weights are rounded stochastically.

    Returns:
        `optax.rmsprop` under `quantize`.

    Example:
        >>> import lowbit_optax as lowbit
        >>> tx = lowbit.rmsprop(1e-3, momentum=0.9)
    """
    rule = optax.rmsprop(
        learning_rate, decay, eps, initial_scale, eps_in_sqrt, centered, momentum, nesterov, bias_correction
    )
    return as_optimizer(rule, options)


@injectable
def scale_by_rms(
    decay: ArrayLike = 0.9,
    eps: ArrayLike = 1e-8,
    initial_scale: ArrayLike = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
    **options: Unpack[StateOptions],
) -> optax.GradientTransformationExtraArgs:
    """RMSProp's direction, with no learning rate, and its average in few bits.

    Args:
        decay: The decay of the average of the squared gradients, `nu`.
        eps: Keeps the divisor above zero.
        initial_scale: What `nu` starts from.
        eps_in_sqrt: Whether `eps` is added under the root, or to it.
        bias_correction: Whether to make up for the averages starting from zero.
        **options: Those of `quantize`, but for `weight_rounding`.

    Returns:
        `optax.scale_by_rms` under `quantize`.

    Example:
        >>> import lowbit_optax as lowbit, optax
        >>> tx = optax.chain(lowbit.scale_by_rms(), optax.scale(-1e-3))
    """
    rule = optax.scale_by_rms(decay, eps, initial_scale, eps_in_sqrt, bias_correction)
    return as_building_block(rule, options)
