"""The optimizers under Hugging Face's Trainer."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, TypeAlias, Unpack, overload

import optax
import torch
from torch.optim.optimizer import ParamsT

from ..trees import PyTree
from .optimizers import AdamW, Base, Named, Number, TorchOptions, parsed

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments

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
def for_trainer(
    args: TrainingArguments,
    *,
    step_in_backward: bool = ...,
    accumulator_bits: Literal[8, 16] = ...,
    **arguments: Unpack[_AdamWArguments],
) -> _ClassAndArguments: ...
@overload
def for_trainer(
    args: TrainingArguments,
    optimizer: Callable[Concatenate[ParamsT, _Signature], Base],
    step_in_backward: bool = ...,
    accumulator_bits: Literal[8, 16] = ...,
    *_: _Signature.args,
    **arguments: _Signature.kwargs,
) -> _ClassAndArguments: ...
def for_trainer(args: TrainingArguments, optimizer: Any = AdamW, **arguments: Any) -> _ClassAndArguments:  # type: ignore[misc]
    """The value for Trainer's `optimizer_cls_and_kwargs`.

    Given a bare class, Trainer passes on neither its learning rate, betas, epsilon and `optim_args`, nor the
    parameters' names. This does, and makes the two groups that Trainer would: with weight decay, and without. The
    optimizer resumes from a checkpoint of any width.

    Args:
        args: The `TrainingArguments`. They are read when Trainer makes the optimizer.
        optimizer: One of this package's classes.
        **arguments: Options, and arguments of `optimizer`, which win over `args`. With `step_in_backward=True` each
            gradient is freed during the backward pass. If `args` asks for accumulation or clipping, it first goes
            into an accumulator of `accumulator_bits`, 16 or 8.

    Example:
        >>> import torch, transformers, lowbit_optax.torch as lowbit
        >>> model, args = torch.nn.Linear(128, 64), transformers.TrainingArguments("run", learning_rate=3e-4)
        >>> trainer = transformers.Trainer(model, args, optimizer_cls_and_kwargs=lowbit.for_trainer(args, bits=4))
    """
    return _Factory, {"args": args, "kind": optimizer, "arguments": arguments}


class _Factory:
    """Trainer calls an instance of any class that is no optimizer with the model itself."""

    def __call__(
        self, model: torch.nn.Module, *, args: TrainingArguments, kind: type, arguments: dict[str, Any]
    ) -> Base:
        trainer = _calling_trainer()
        arguments = _from_args(args, kind, _optim_args(args.optim_args) | arguments)
        in_backward = parsed("step_in_backward", arguments.pop("step_in_backward", False))
        bits = parsed("accumulator_bits", arguments.pop("accumulator_bits", None))
        if not isinstance(in_backward, bool):
            raise ValueError(f"step_in_backward must be True or False, not {in_backward!r}.")
        if bits not in (None, 8, 16) or (bits and not in_backward):
            raise ValueError(f"accumulator_bits is 8 or 16, and needs step_in_backward=True. It is {bits!r}.")
        optimizer = kind(_groups(model, trainer), **arguments)
        optimizer.converts_options = True
        if in_backward:
            from ._trainer_callback import StepInBackward

            if trainer is None or not isinstance(optimizer, Named):
                raise ValueError(
                    "step_in_backward needs a Trainer to make the optimizer, and one of the named classes."
                )
            # It goes first, so that the callbacks that report the logs see the gradients' norm.
            others = [x for x in trainer.callback_handler.callbacks if not isinstance(x, StepInBackward)]
            trainer.callback_handler.callbacks = [StepInBackward(optimizer, args, bits), *others]
        return optimizer


def _calling_trainer() -> Trainer | None:
    """Trainer gives a factory the model but not itself, and a subclass may choose which weights decay."""
    from transformers import Trainer

    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def _groups(model: torch.nn.Module, trainer: Trainer | None) -> list[dict[str, Any]]:
    from transformers import Trainer

    decayed = set((type(trainer) if trainer else Trainer).get_decay_parameter_names(trainer, model))  # type: ignore[arg-type]
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    names = [[name for name in trained if (name in decayed) == decays] for decays in (True, False)]
    with_decay, without = ({"params": [trained[name] for name in part], "param_names": part} for part in names)
    return [with_decay, {**without, "weight_decay": 0.0}]


def _optim_args(text: str | None) -> dict[str, Any]:
    """Trainer's "name=value,name=value". A value may have commas of its own."""
    pairs = [item.partition("=") for item in re.split(r",(?=\s*\w+\s*=)", text)] if text else []
    if not all(sign for _, sign, _ in pairs):
        raise ValueError(f"optim_args must look like 'bits=4,amsgrad=true', not {text!r}.")
    return {name.strip(): value.strip() for name, _, value in pairs}


def _from_args(args: TrainingArguments, kind: type, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments for `kind`: those that were given, and for the rest what `args` says."""
    taken = inspect.signature(kind).parameters
    offered = {"lr": args.learning_rate, "eps": args.adam_epsilon, "weight_decay": args.weight_decay}
    arguments = {name: value for name, value in offered.items() if name in taken} | given
    if "betas" in taken:
        betas = parsed("betas", given.get("betas", (args.adam_beta1, args.adam_beta2, *taken["betas"].default[2:])))
        arguments["betas"] = tuple(arguments.pop(f"beta{number}", beta) for number, beta in enumerate(betas, 1))
    if isinstance(given.get("transformation"), optax.GradientTransformation) and "lr" not in given:
        arguments["transformation"] = _per_unit_of(args.learning_rate, given["transformation"])
    return arguments


def _per_unit_of(rate: float, tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """`tx` has its own rate. Divided by Trainer's, which then multiplies it, it gains the schedule alone."""
    if not rate > 0:
        raise ValueError(f"learning_rate must be the transformation's own rate, not {rate!r}.")

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> tuple[PyTree, PyTree]:
        updates, state = optax.with_extra_args_support(tx).update(updates, state, params, **extra)
        return optax.tree.scale(1 / rate, updates), state

    return optax.GradientTransformationExtraArgs(tx.init, update)
