"""Adam and its near kin."""

from __future__ import annotations

from typing import Unpack

import optax
import optax.contrib
from jax.typing import ArrayLike

from .._options import Options, StateOptions
from .._quantize import as_building_block, as_optimizer
from ._inject import injectable
from ._types import Mask, ScalarOrSchedule


@injectable
def adam(
    learning_rate: ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    *,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    """Adam, with its two moments in few bits.

    Each weight moves by its average gradient over the root of its average squared gradient. Those averages take 8 bytes
    per weight in float32, 2.06 at the default of `bits=8`, and 1.06 at `bits=4`.

    Args:
        learning_rate: The size of a step, or a schedule that gives it from the count of steps.
        b1: The decay of the average of the gradients, `mu`.
        b2: The decay of the average of their squares, `nu`.
        eps: Added to the root of `nu`, so that nothing is divided by zero.
        eps_root: Added to `nu` under the root. Derivatives through the optimizer need it.
        nesterov: Whether to step as if the momentum had taken this gradient twice.
        **options: Those of `quantize`, such as `bits` and `full_precision`. 16-bit weights are rounded stochastically.

    Returns:
        `optax.adam` under `quantize`.

    Example:
        >>> import lowbit_optax as lowbit
        >>> tx = lowbit.adam(1e-3, bits=4)
    """
    rule = optax.adam(learning_rate, b1, b2, eps, eps_root, nesterov=nesterov)
    return as_optimizer(rule, options)


@injectable
def adamw(
    learning_rate: ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    *,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Mask | None = None,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    """Adam with decoupled weight decay, and its two moments in few bits.

    The moments take 8 bytes per weight in float32, 2.06 at the default of `bits=8`, and 1.06 at `bits=4`.

    Args:
        learning_rate: The size of a step, or a schedule that gives it from the count of steps.
        b1: The decay of the average of the gradients, `mu`.
        b2: The decay of the average of their squares, `nu`.
        eps: Added to the root of `nu`, so that nothing is divided by zero.
        eps_root: Added to `nu` under the root. Derivatives through the optimizer need it.
        weight_decay: The share of each weight that a step takes away, times the learning rate.
        mask: The parameters that decay: a tree of booleans, or a function from the parameters to one.
        nesterov: Whether to step as if the momentum had taken this gradient twice.
        **options: Those of `quantize`, such as `bits` and `full_precision`. 16-bit weights are rounded stochastically.

    Returns:
        `optax.adamw` under `quantize`.

    Example:
        >>> import lowbit_optax as lowbit
        >>> tx = lowbit.adamw(3e-4, weight_decay=0.1, bits=4, full_precision="*embed*")
    """
    rule = optax.adamw(learning_rate, b1, b2, eps, eps_root, weight_decay=weight_decay, mask=mask, nesterov=nesterov)
    return as_optimizer(rule, options)


@injectable
def amsgrad(
    learning_rate: ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    *,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    """Adam that divides by the greatest `nu` so far, with its three moments in few bits.

    A maximum never forgets a rounding error, so `nu` and `nu_max` take at least 16 bits each.

    Args:
        learning_rate: The size of a step, or a schedule that gives it from the count of steps.
        b1: The decay of the average of the gradients, `mu`.
        b2: The decay of the average of their squares, `nu`.
        eps: Added to the root of `nu`, so that nothing is divided by zero.
        eps_root: Added to `nu` under the root. Derivatives through the optimizer need it.
        bias_correction_mu: Whether to make up for `mu` starting from zero.
        bias_correction_nu: Likewise for `nu`, before its maximum is taken.
        **options: Those of `quantize`, such as `bits` and `full_precision`. 16-bit weights are rounded stochastically.

    Returns:
        `optax.amsgrad` under `quantize`.

    Example:
        >>> import lowbit_optax as lowbit
        >>> tx = lowbit.amsgrad(1e-3)
    """
    rule = optax.amsgrad(
        learning_rate,
        b1,
        b2,
        eps,
        eps_root,
        bias_correction_mu=bias_correction_mu,
        bias_correction_nu=bias_correction_nu,
    )
    return as_optimizer(rule, options)


@injectable
def lamb(
    learning_rate: ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-6,
    eps_root: ArrayLike = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Mask | None = None,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    """AdamW with each parameter's step scaled to that parameter's norm, and its two moments in few bits.

    Args:
        learning_rate: The size of a step, or a schedule that gives it from the count of steps.
        b1: The decay of the average of the gradients, `mu`.
        b2: The decay of the average of their squares, `nu`.
        eps: Added to the root of `nu`, so that nothing is divided by zero.
        eps_root: Added to `nu` under the root. Derivatives through the optimizer need it.
        weight_decay: The share of each weight that is added to Adam's step before that is scaled.
        mask: The parameters that decay: a tree of booleans, or a function from the parameters to one.
        **options: Those of `quantize`, such as `bits` and `full_precision`. 16-bit weights are rounded stochastically.

    Returns:
        `optax.lamb` under `quantize`.

    Example:
        >>> import lowbit_optax as lowbit
        >>> tx = lowbit.lamb(1e-3, weight_decay=0.01)
    """
    rule = optax.lamb(learning_rate, b1, b2, eps, eps_root, weight_decay, mask)
    return as_optimizer(rule, options)


@injectable
def scale_by_adam(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    *,
    nesterov: bool = False,
    **options: Unpack[StateOptions],
) -> optax.GradientTransformationExtraArgs:
    """Adam's direction, with no learning rate, and its two moments in few bits.

    Args:
        b1: The decay of the average of the gradients, `mu`.
        b2: The decay of the average of their squares, `nu`.
        eps: Added to the root of `nu`, so that nothing is divided by zero.
        eps_root: Added to `nu` under the root. Derivatives through the optimizer need it.
        nesterov: Whether to step as if the momentum had taken this gradient twice.
        **options: Those of `quantize`, but for `weight_rounding`.

    Returns:
        `optax.scale_by_adam` under `quantize`.

    Example:
        >>> import lowbit_optax as lowbit, optax
        >>> tx = optax.chain(lowbit.scale_by_adam(bits=4), optax.scale(-1e-3))
    """
    rule = optax.scale_by_adam(b1, b2, eps, eps_root, nesterov=nesterov)
    return as_building_block(rule, options)


@injectable
def scale_by_amsgrad(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    *,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    **options: Unpack[StateOptions],
) -> optax.GradientTransformationExtraArgs:
    """AMSGrad's direction, with no learning rate, and its three moments in few bits.

    Args:
        b1: The decay of the average of the gradients, `mu`.
        b2: The decay of the average of their squares, `nu`.
        eps: Added to the root of `nu`, so that nothing is divided by zero.
        eps_root: Added to `nu` under the root. Derivatives through the optimizer need it.
        bias_correction_mu: Whether to make up for `mu` starting from zero.
        bias_correction_nu: Likewise for `nu`, before its maximum is taken.
        **options: Those of `quantize`, but for `weight_rounding`.

    Returns:
        `optax.scale_by_amsgrad` under `quantize`.

    Example:
        >>> import lowbit_optax as lowbit, optax
        >>> tx = optax.chain(lowbit.scale_by_amsgrad(), optax.scale(-1e-3))
    """
    rule = optax.scale_by_amsgrad(
        b1, b2, eps, eps_root, bias_correction_mu=bias_correction_mu, bias_correction_nu=bias_correction_nu
    )
    return as_building_block(rule, options)
