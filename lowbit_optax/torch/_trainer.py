"""The optimizers under Hugging Face's Trainer."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeAlias, Unpack, overload

import torch
from torch.optim.optimizer import ParamsT

from .optimizers import AdamW, Base, Number, TorchOptions

if TYPE_CHECKING:
    from transformers import TrainingArguments

_Signature = ParamSpec("_Signature")
_ClassAndArguments: TypeAlias = tuple[Any, dict[str, Any]]  # Trainer's own annotation leaves out its factories.


class _AdamWArguments(TorchOptions, total=False):
    lr: Number
    betas: tuple[Number, Number]
    eps: float
    weight_decay: float
    amsgrad: bool
    maximize: bool


@overload
def for_trainer(args: TrainingArguments, **arguments: Unpack[_AdamWArguments]) -> _ClassAndArguments: ...
@overload
def for_trainer(
    args: TrainingArguments,
    optimizer: Callable[Concatenate[ParamsT, _Signature], Base],
    *_: _Signature.args,
    **arguments: _Signature.kwargs,
) -> _ClassAndArguments: ...
def for_trainer(args: TrainingArguments, optimizer: Any = AdamW, **arguments: Any) -> _ClassAndArguments:  # type: ignore[misc]
    """The value for Trainer's `optimizer_cls_and_kwargs`.

    Given a bare class, Trainer passes on neither its learning rate, betas and epsilon nor the parameters' names. This
    does, and makes the two groups that Trainer would: with weight decay, and without.

    Args:
        args: The `TrainingArguments`. They are read when Trainer makes the optimizer.
        optimizer: One of this package's classes.
        **arguments: Options, and arguments of `optimizer`, which win over `args`.

    Example:
        >>> import torch, transformers, lowbit_optax.torch as lowbit
        >>> model, args = torch.nn.Linear(128, 64), transformers.TrainingArguments("run", learning_rate=3e-4)
        >>> trainer = transformers.Trainer(model, args, optimizer_cls_and_kwargs=lowbit.for_trainer(args, bits=4))
    """
    return _Factory, {"args": args, "optimizer": optimizer, "arguments": arguments}


class _Factory:
    """Trainer calls an instance of any class that is no optimizer with the model itself."""

    def __call__(
        self, model: torch.nn.Module, *, args: TrainingArguments, optimizer: type, arguments: dict[str, Any]
    ) -> Base:
        from transformers import Trainer

        taken = inspect.signature(optimizer).parameters
        given: dict[str, Any] = {"lr": args.learning_rate, "eps": args.adam_epsilon, "weight_decay": args.weight_decay}
        if "betas" in taken:
            given["betas"] = (args.adam_beta1, args.adam_beta2, *taken["betas"].default[2:])
        decayed = set(Trainer.get_decay_parameter_names(None, model))  # type: ignore[arg-type]
        trained = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
        groups = [
            {"params": [param for name, param in trained if (name in decayed) == decays]}
            | {"param_names": [name for name, _ in trained if (name in decayed) == decays]}
            | ({} if decays else {"weight_decay": 0.0})
            for decays in (True, False)
        ]
        return optimizer(groups, **{name: value for name, value in given.items() if name in taken} | arguments)
