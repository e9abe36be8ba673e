"""The classes that torch.optim lacks."""

from typing import Unpack

import torch
from torch.optim.optimizer import ParamsT

from ..state import Group
from . import _rules
from ._named import Named
from ._recipes import ADAMS_MOMENTS, Algorithm
from ._types import AnyPrecisionOptions, Number, TorchOptions


class Lion(Named):
    """Optax's Lion with its momentum in few bits, and bitsandbytes' arguments.

    Args:
        params: Tensors, the pairs of `model.named_parameters()`, or groups of either. A group may set any option.
        lr: The size of a step.
        betas: The momentum's share of the step before its sign is taken, and the momentum's decay.
        weight_decay: The share of each weight that a step takes away, times the learning rate.
        **options: Those of `AdamW`, such as `bits` and `full_precision`.

    Example:
        >>> import torch, lowbit_optax.torch as lowbit
        >>> model = torch.nn.Linear(128, 64)
        >>> optimizer = lowbit.Lion(model.named_parameters(), lr=1e-4, weight_decay=0.1)
    """

    _algorithm = Algorithm(_rules.lion, {"mu": "exp_avg"})

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        **options: Unpack[TorchOptions],
    ) -> None:
        super().__init__(locals())


class AdEMAMix(Named):
    """Optax's AdEMAMix with its three moments in few bits, and bitsandbytes' arguments.

    Args:
        params: Tensors, the pairs of `model.named_parameters()`, or groups of either. A group may set any option.
        lr: The size of a step.
        betas: The decays of the fast average, of the average of squares, and of the slow average.
        alpha: The weight of the slow average in a step.
        t_alpha: The steps over which `alpha` rises from 0.
        t_beta3: The steps over which the third beta rises from the first.
        eps: Added to the root in the denominator, so that nothing is divided by zero.
        weight_decay: The share of each weight that a step takes away, times the learning rate.
        **options: Those of `AdamW`, such as `bits` and `full_precision`.

    Example:
        >>> import torch, lowbit_optax.torch as lowbit
        >>> model = torch.nn.Linear(128, 64)
        >>> optimizer = lowbit.AdEMAMix(model.named_parameters(), t_alpha=1000, t_beta3=1000)
    """

    _algorithm = Algorithm(
        _rules.ademamix,
        {"m1": "exp_avg", "m2": "exp_avg_slow", "nu": "exp_avg_sq"},
        numbers=(*Algorithm.numbers, "alpha"),
        betas=3,
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **options: Unpack[TorchOptions],
    ) -> None:
        super().__init__(locals())


class LAMB(Named):
    """Optax's LAMB with its two moments in few bits: AdamW's step, scaled to the norm of each parameter.

    Args:
        params: Tensors, the pairs of `model.named_parameters()`, or groups of either. A group may set any option.
        lr: The size of a step.
        betas: The decays of the averages of the gradients and of their squares.
        eps: Added to the root in the denominator, so that nothing is divided by zero.
        weight_decay: This times the weight is added to Adam's step, before that is scaled.
        **options: Those of `AdamW`, such as `bits` and `full_precision`.

    Example:
        >>> import torch, lowbit_optax.torch as lowbit
        >>> model = torch.nn.Linear(128, 64)
        >>> optimizer = lowbit.LAMB(model.named_parameters(), lr=1e-2, weight_decay=0.01)
    """

    _algorithm = Algorithm(_rules.lamb, ADAMS_MOMENTS, elementwise=False)

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        **options: Unpack[TorchOptions],
    ) -> None:
        super().__init__(locals())


class LARS(Named):
    """Optax's LARS with its momentum in few bits. That averages whole steps, the learning rate included.

    Args:
        params: Tensors, the pairs of `model.named_parameters()`, or groups of either. A group may set any option.
        lr: The size of a step.
        momentum: The decay of the momentum. With 0 none is kept.
        weight_decay: This times the weight is added to the gradient.
        nesterov: Whether to step as if the momentum had taken this gradient twice.
        trust_coefficient: The norm that a gradient is scaled to, as a share of its parameter's.
        eps: Added to the gradient's norm before it divides.
        **options: Those of `AdamW`, such as `bits` and `full_precision`.

    Example:
        >>> import torch, lowbit_optax.torch as lowbit
        >>> model = torch.nn.Linear(128, 64)
        >>> optimizer = lowbit.LARS(model.named_parameters(), lr=1.0, weight_decay=1e-4)
    """

    _algorithm = Algorithm(
        _rules.lars,
        {"trace": "trace"},
        numbers=("lr", "momentum", "weight_decay", "trust_coefficient", "eps"),
        decays=("momentum",),
        elementwise=False,
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        momentum: float = 0.9,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        trust_coefficient: float = 1e-3,
        eps: float = 0,
        **options: Unpack[TorchOptions],
    ) -> None:
        super().__init__(locals())


class AnyPrecisionAdamW(Named):
    """AdamW with a type for each part of its state, and torchdistx's arguments.

    Args:
        params: Tensors, the pairs of `model.named_parameters()`, or groups of either. A group may set any option.
        lr: The size of a step.
        betas: The decays of the averages of the gradients and of their squares.
        eps: Added to the root in the denominator, so that nothing is divided by zero.
        weight_decay: The share of each weight that a step takes away, times the learning rate.
        use_kahan_summation: Whether to carry what rounding takes from each weight into the next step.
        momentum_dtype: float32, bfloat16 or float16.
        variance_dtype: Likewise.
        compensation_buffer_dtype: The type of what Kahan summation carries.
        **options: Those of `AdamW`, but for `bits`.

    Example:
        >>> import torch, lowbit_optax.torch as lowbit
        >>> model = torch.nn.Linear(128, 64)
        >>> optimizer = lowbit.AnyPrecisionAdamW(model.named_parameters(), momentum_dtype=torch.bfloat16)
    """

    _algorithm = Algorithm(_rules.anyprecision_adamw, ADAMS_MOMENTS)

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        use_kahan_summation: bool = False,
        momentum_dtype: torch.dtype = torch.float32,
        variance_dtype: torch.dtype = torch.bfloat16,
        compensation_buffer_dtype: torch.dtype = torch.bfloat16,
        **options: Unpack[AnyPrecisionOptions],
    ) -> None:
        super().__init__(locals())

    def _check_group(self, group: Group) -> None:
        if "bits" in group or "bits" in self._roster.options:
            raise TypeError("AnyPrecisionAdamW takes momentum_dtype and variance_dtype in place of bits.")
        super()._check_group(group)
