"""The classes that torch.optim has too, with its arguments and defaults."""

from collections.abc import Sequence
from typing import Literal, Unpack

import torch
from torch.optim.optimizer import ParamsT

from ..state import Group
from . import _rules
from ._named import Named
from ._recipes import ADAMS_MOMENTS, Algorithm
from ._types import Number, TorchOptions


class Adam(Named):
    """`torch.optim.Adam` with its two moments in few bits.

    Args:
        params: Tensors, the pairs of `model.named_parameters()`, or groups of either. A group may set any option.
        lr: The size of a step.
        betas: The decays of the averages of the gradients and of their squares.
        eps: Added to the root in the denominator, so that nothing is divided by zero.
        weight_decay: This times the weight is added to the gradient, unless the decay is decoupled.
        amsgrad: Whether to divide by the greatest average of squares so far.
        maximize: Whether to climb the gradient.
        decoupled_weight_decay: Whether the decay is `AdamW`'s.
        **options: Those of `AdamW`, such as `bits` and `full_precision`.

    Example:
        >>> import torch, lowbit_optax.torch as lowbit
        >>> model = torch.nn.Linear(128, 64)
        >>> optimizer = lowbit.Adam(model.named_parameters(), lr=3e-4, bits=4)
    """

    _algorithm = Algorithm(_rules.adam, {**ADAMS_MOMENTS, "nu_max": "max_exp_avg_sq"})

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        super().__init__(locals())

    def _hyperparameters(self, saved: Group) -> Group:
        is_bitsandbytes = "t_beta3" in saved and "decoupled_weight_decay" not in saved  # Its Adam is AdamW.
        return super()._hyperparameters(saved) | ({"decoupled_weight_decay": True} if is_bitsandbytes else {})


class AdamW(Named):
    """`torch.optim.AdamW` with its two moments in few bits.

    They take 8 bytes per weight in float32, 2.06 at the default of `bits=8`, and 1.06 at `bits=4`.

    Args:
        params: Tensors, the pairs of `model.named_parameters()`, or groups of either. A group may set any option.
        lr: The size of a step.
        betas: The decays of the averages of the gradients and of their squares.
        eps: Added to the root in the denominator, so that nothing is divided by zero.
        weight_decay: The share of each weight that a step takes away, times the learning rate.
        amsgrad: Whether to divide by the greatest average of squares so far.
        maximize: Whether to climb the gradient.
        **options: Those of `lowbit_optax.quantize`: `bits`, `full_precision`, `min_size`, `block_size`, `offload`,
            `weight_rounding` and `implementation`. Patterns match torch's dotted names, and `full_precision` also takes
            tensors and modules. 16-bit weights are rounded stochastically by default. torch's `foreach` and `fused`
            are accepted, since every step is fused.

    Example:
        >>> import torch, lowbit_optax.torch as lowbit
        >>> model = torch.nn.Linear(128, 64)
        >>> optimizer = lowbit.AdamW(model.named_parameters(), lr=3e-4, bits=4, full_precision="bias")
    """

    _algorithm = Adam._algorithm

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        super().__init__(locals())


class SGD(Named):
    """`torch.optim.SGD` with its momentum in few bits.

    Args:
        params: Tensors, the pairs of `model.named_parameters()`, or groups of either. A group may set any option.
        lr: The size of a step.
        momentum: The decay of the momentum. With 0 none is kept.
        dampening: The share of each gradient after the first that the momentum leaves out.
        weight_decay: This times the weight is added to the gradient.
        nesterov: Whether to step as if the momentum had taken this gradient twice.
        maximize: Whether to climb the gradient.
        **options: Those of `AdamW`, such as `bits` and `full_precision`.

    Example:
        >>> import torch, lowbit_optax.torch as lowbit
        >>> model = torch.nn.Linear(128, 64)
        >>> optimizer = lowbit.SGD(model.named_parameters(), lr=0.1, momentum=0.9)
    """

    _algorithm = Algorithm(
        _rules.sgd,
        {"trace": "momentum_buffer"},
        numbers=("lr", "momentum", "dampening", "weight_decay"),
        decays=("momentum",),
        takes_sparse=True,
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Number = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        super().__init__(locals())

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError("nesterov=True needs a momentum, and no dampening.")

    def _from_betas(self, betas: Sequence[float]) -> Group:
        return {"momentum": betas[0], "dampening": 0, "nesterov": False}  # Its kernels ignore the last two.


class RMSprop(Named):
    """`torch.optim.RMSprop` with its state in few bits.

    Args:
        params: Tensors, the pairs of `model.named_parameters()`, or groups of either. A group may set any option.
        lr: The size of a step.
        alpha: The decay of the average of the squared gradients.
        eps: Added to the root in the denominator, so that nothing is divided by zero.
        weight_decay: This times the weight is added to the gradient.
        momentum: The decay of the momentum. With 0 none is kept.
        centered: Whether to divide by the gradients' deviation. Both averages then stay float32.
        maximize: Whether to climb the gradient.
        **options: Those of `AdamW`, such as `bits` and `full_precision`.

    Example:
        >>> import torch, lowbit_optax.torch as lowbit
        >>> model = torch.nn.Linear(128, 64)
        >>> optimizer = lowbit.RMSprop(model.named_parameters(), lr=1e-3, momentum=0.9)
    """

    _algorithm = Algorithm(
        _rules.rmsprop,
        {"nu": "square_avg", "mu": "grad_avg", "trace": "momentum_buffer"},
        numbers=("lr", "alpha", "eps", "weight_decay", "momentum"),
        decays=("alpha", "momentum"),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        super().__init__(locals())

    def _from_betas(self, betas: Sequence[float]) -> Group:
        return {"alpha": betas[0], "momentum": 0, "centered": False}  # Its kernels ignore the momentum.


class Adagrad(Named):
    """`torch.optim.Adagrad` with its sums of squared gradients in few bits.

    Args:
        params: Tensors, the pairs of `model.named_parameters()`, or groups of either. A group may set any option.
        lr: The size of a step.
        lr_decay: The rate is divided by 1 plus this times the steps taken.
        weight_decay: This times the weight is added to the gradient.
        initial_accumulator_value: What the sums start at.
        eps: Added to the root in the denominator, so that nothing is divided by zero.
        maximize: Whether to climb the gradient.
        **options: Those of `AdamW`, such as `bits` and `full_precision`.

    Example:
        >>> import torch, lowbit_optax.torch as lowbit
        >>> model = torch.nn.Linear(128, 64)
        >>> optimizer = lowbit.Adagrad(model.named_parameters(), lr=0.1)
    """

    _algorithm = Algorithm(
        _rules.adagrad,
        {"sum_of_squares": "sum"},
        numbers=("lr", "lr_decay", "weight_decay", "eps"),
        decays=(),
        takes_sparse=True,
    )
    _starts_at_once = True

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        super().__init__(locals())

    def _from_betas(self, betas: Sequence[float]) -> Group:
        return {}


class Muon(Named):
    """`torch.optim.Muon` with its momentum in few bits. It takes matrices only, and orthogonalises in float32.

    Args:
        params: Tensors, the pairs of `model.named_parameters()`, or groups of either. A group may set any option.
        lr: The size of a step.
        weight_decay: The share of each weight that a step takes away, times the learning rate.
        momentum: The decay of the momentum. With 0 none is kept.
        nesterov: Whether to step as if the momentum had taken this gradient twice.
        ns_coefficients: Those of the Newton-Schulz polynomial.
        eps: Added to a matrix's norm before it is divided by that.
        ns_steps: How many Newton-Schulz iterations to take.
        adjust_lr_fn: How the rate follows a matrix's shape. None is "original".
        **options: Those of `AdamW`, such as `bits` and `full_precision`.

    Example:
        >>> import torch, lowbit_optax.torch as lowbit
        >>> model = torch.nn.Linear(128, 64, bias=False)
        >>> optimizer = lowbit.Muon(model.named_parameters(), lr=0.02)
    """

    _algorithm = Algorithm(
        _rules.muon,
        {"trace": "momentum_buffer"},
        numbers=("lr", "weight_decay", "momentum", "eps"),
        decays=("momentum",),
        elementwise=False,
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
        **options: Unpack[TorchOptions],
    ) -> None:
        super().__init__(locals())

    def _check_param(self, param: torch.Tensor, name: str, *, is_flat: bool) -> None:
        super()._check_param(param, name, is_flat=is_flat)
        if param.ndim != 2:
            raise ValueError(
                f"Muon only supports 2D parameters, so it takes matrices only, but {name!r} is {tuple(param.shape)}."
            )
        if param.is_complex():
            raise RuntimeError(f"Muon does not support complex parameters, such as {name!r}.")
