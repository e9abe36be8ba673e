"""Muon."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Unpack

import optax
import optax.contrib
from jax.typing import ArrayLike

from ...trees import PyTree
from .._options import Options
from .._quantize import as_optimizer
from ._inject import injectable
from ._types import Mask, ScalarOrSchedule


@injectable
def muon(
    learning_rate: ScalarOrSchedule,
    ns_coeffs: Sequence[ArrayLike] | Sequence[Sequence[ArrayLike]] | str = (3.4445, -4.775, 2.0315),
    ns_steps: ArrayLike = 5,
    beta: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    weight_decay: ArrayLike = 0.0,
    weight_decay_mask: Mask | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Literal["frobenius", "spectral", "aol", "schatten"] = "frobenius",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.999,
    adam_eps_root: ArrayLike = 0.0,
    adam_weight_decay: ArrayLike = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: PyTree | None = None,
    consistent_rms: ArrayLike | None = None,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    """Steps each matrix by its orthogonalised momentum and the rest by AdamW, with all their moments in few bits.

    Args:
        learning_rate: The size of a step, or a schedule that gives it from the count of steps.
        ns_coeffs: The three coefficients of the Newton-Schulz iteration, three for each round, or the name of one of
            Optax's presets.
        ns_steps: The rounds of that iteration.
        beta: The decay of the momentum, `mu`.
        eps: Keeps divisors above zero.
        weight_decay: The share of each matrix that a step takes away, times the learning rate.
        weight_decay_mask: The parameters that decay: a tree of booleans, or a function from the parameters to one.
        nesterov: Whether to step as if the momentum had taken this gradient twice.
        adaptive: Whether to scale each step by the dual norm of its momentum.
        preconditioning: How the momentum is scaled before the iteration.
        adam_b1: AdamW's `b1`.
        adam_b2: AdamW's `b2`.
        adam_eps_root: AdamW's `eps_root`.
        adam_weight_decay: AdamW's `weight_decay`.
        adam_learning_rate: AdamW's rate, by default `learning_rate`.
        muon_weight_dimension_numbers: A tree of `optax.contrib.MuonDimensionNumbers`, or a function that gives one, to
            say which parameters are matrices and along which axes. By default, those with two axes.
        consistent_rms: If given, the root mean square of a step before the rate, whatever the matrix's shape.
        **options: Those of `quantize`, such as `bits` and `full_precision`. 16-bit weights are rounded stochastically.

    Returns:
        `optax.contrib.muon` under `quantize`.

    Example:
        >>> import lowbit_optax as lowbit
        >>> tx = lowbit.muon(0.02, adam_learning_rate=3e-4)
    """
    rule = optax.contrib.muon(
        learning_rate,
        ns_coeffs,
        ns_steps,
        beta,
        eps,
        weight_decay,
        weight_decay_mask,
        nesterov=nesterov,
        adaptive=adaptive,
        preconditioning=preconditioning,
        adam_b1=adam_b1,
        adam_b2=adam_b2,
        adam_eps_root=adam_eps_root,
        adam_weight_decay=adam_weight_decay,
        adam_learning_rate=adam_learning_rate,
        muon_weight_dimension_numbers=muon_weight_dimension_numbers,
        consistent_rms=consistent_rms,
    )
    return as_optimizer(rule, options)
