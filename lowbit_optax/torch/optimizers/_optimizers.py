"""The optimizer classes: torch's arguments and defaults, and the rule that each runs."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from . import _rules
from ._base import Group
from ._named import Named

Number = float | torch.Tensor


def _arguments(scope: dict[str, Any]) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """A constructor's `locals()` as its parameters, its hyperparameters and its options."""
    given = {name: value for name, value in scope.items() if name not in ("self", "__class__")}
    params, options = given.pop("params"), given.pop("options")
    return params, given, options


class Adam(Named):
    """`torch.optim.Adam` with its state in few bits. Weight decay is added to the gradient, unless it is decoupled."""

    _rule = staticmethod(_rules.adam)
    _names: ClassVar[Mapping[str, str]] = {"nu_max": "max_exp_avg_sq"}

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
        **options: Any,
    ) -> None:
        super().__init__(*_arguments(locals()))

    def _hyperparameters(self, saved: Group) -> Group:
        is_bitsandbytes = "t_beta3" in saved and "decoupled_weight_decay" not in saved  # Its Adam is AdamW.
        return super()._hyperparameters(saved) | ({"decoupled_weight_decay": True} if is_bitsandbytes else {})


class AdamW(Named):
    """`torch.optim.AdamW` with its state in few bits.

    Args:
        params: Tensors, the pairs of `model.named_parameters()`, or groups of either. A group may set any option.
        lr: As in torch, and so are the arguments up to `options`.
        **options: Those of `lowbit_optax.quantize`. Patterns match torch's dotted names, and `full_precision` also
            takes tensors and modules. 16-bit weights are rounded stochastically by default.

    Example:
        >>> import torch, lowbit_optax.torch as lowbit
        >>> model = torch.nn.Linear(128, 64)
        >>> optimizer = lowbit.AdamW(model.named_parameters(), lr=3e-4, bits=4, full_precision="bias")
    """

    _rule = staticmethod(_rules.adam)
    _names = Adam._names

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
        **options: Any,
    ) -> None:
        super().__init__(*_arguments(locals()))


class SGD(Named):
    """`torch.optim.SGD` with its momentum in few bits."""

    _rule = staticmethod(_rules.sgd)
    _numbers = ("lr", "momentum", "dampening", "weight_decay")
    _decays = ("momentum",)
    _names: ClassVar[Mapping[str, str]] = {"trace": "momentum_buffer"}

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
        **options: Any,
    ) -> None:
        super().__init__(*_arguments(locals()))

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError("nesterov=True needs a momentum, and no dampening.")

    def _from_betas(self, betas: Sequence[float]) -> Group:
        return dict(zip(("momentum", "dampening"), betas))


class RMSprop(Named):
    """`torch.optim.RMSprop` with its state in few bits."""

    _rule = staticmethod(_rules.rmsprop)
    _numbers = ("lr", "alpha", "eps", "weight_decay", "momentum")
    _decays = ("alpha", "momentum")
    _names: ClassVar[Mapping[str, str]] = {"nu": "square_avg", "mu": "grad_avg", "trace": "momentum_buffer"}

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
        **options: Any,
    ) -> None:
        super().__init__(*_arguments(locals()))

    def _from_betas(self, betas: Sequence[float]) -> Group:
        return {"alpha": betas[0]}


class Adagrad(Named):
    """`torch.optim.Adagrad` with its sums in few bits."""

    _rule = staticmethod(_rules.adagrad)
    _numbers = ("lr", "lr_decay", "weight_decay", "eps")
    _decays = ()
    _names: ClassVar[Mapping[str, str]] = {"sum_of_squares": "sum"}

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
        **options: Any,
    ) -> None:
        super().__init__(*_arguments(locals()))

    def _from_betas(self, betas: Sequence[float]) -> Group:
        return {}


class Muon(Named):
    """`torch.optim.Muon` with its momentum in few bits. It takes matrices only, and orthogonalises in float32."""

    _rule = staticmethod(_rules.muon)
    _numbers = ("lr", "weight_decay", "momentum", "eps")
    _decays = ("momentum",)
    _names = SGD._names
    _elementwise = False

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
        adjust_lr_fn: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*_arguments(locals()))

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        for name, param in zip(group.get("param_names", range(len(group["params"]))), group["params"]):
            if param.ndim != 2:
                raise ValueError(f"Muon takes matrices only, but the parameter {name!r} is {tuple(param.shape)}.")


class Lion(Named):
    """Optax's Lion with its momentum in few bits, and bitsandbytes' arguments. Weight decay is decoupled."""

    _rule = staticmethod(_rules.lion)

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        super().__init__(*_arguments(locals()))


class AdEMAMix(Named):
    """Optax's AdEMAMix with its state in few bits, and bitsandbytes' arguments.

    `alpha` rises from 0 over the first `t_alpha` steps, and the third beta from the first over `t_beta3`.
    """

    _rule = staticmethod(_rules.ademamix)
    _numbers = (*Named._numbers, "alpha")
    _beta_count = 3
    _names: ClassVar[Mapping[str, str]] = {"m1": "exp_avg", "m2": "exp_avg_slow"}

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
        **options: Any,
    ) -> None:
        super().__init__(*_arguments(locals()))


class LAMB(Named):
    """Optax's LAMB with its state in few bits."""

    _rule = staticmethod(_rules.lamb)
    _elementwise = False

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        super().__init__(*_arguments(locals()))


class LARS(Named):
    """Optax's LARS with its momentum in few bits. That averages whole steps, the learning rate included."""

    _rule = staticmethod(_rules.lars)
    _numbers = ("lr", "momentum", "weight_decay", "trust_coefficient", "eps")
    _decays = ("momentum",)
    _elementwise = False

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
        **options: Any,
    ) -> None:
        super().__init__(*_arguments(locals()))


class AnyPrecisionAdamW(Named):
    """AdamW with a type for each part of its state, and torchdistx's arguments. It takes every option but `bits`."""

    _rule = staticmethod(_rules.anyprecision_adamw)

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
        **options: Any,
    ) -> None:
        super().__init__(*_arguments(locals()))

    def _check_group(self, group: Group) -> None:
        if "bits" in group or "bits" in self._options:
            raise TypeError("AnyPrecisionAdamW takes momentum_dtype and variance_dtype in place of bits.")
        super()._check_group(group)
