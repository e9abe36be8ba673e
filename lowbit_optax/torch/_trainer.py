"""The optimizers under Hugging Face's Trainer."""

import inspect
from typing import Any

import torch

from .optimizers._optimizers import AdamW


def for_trainer(args: Any, optimizer: type = AdamW, **arguments: Any) -> tuple[type, dict[str, Any]]:
    """The value for Trainer's `optimizer_cls_and_kwargs`.

    Given a bare class, Trainer passes on neither its learning rate, betas and epsilon nor the parameters' names. This
    does, and makes the two groups that Trainer would: with weight decay, and without.

    Args:
        args: The `TrainingArguments`. They are read when Trainer makes the optimizer.
        optimizer: One of this package's classes.
        **arguments: Config, and arguments of `optimizer`, which win over `args`.

    Example:
        `Trainer(model, args, optimizer_cls_and_kwargs=lowbit.for_trainer(args, bits=4, full_precision="*wte*"))`
    """
    return _Factory, {"args": args, "optimizer": optimizer, "arguments": arguments}


class _Factory:
    """Trainer calls an instance of any class that is no optimizer with the model itself."""

    def __call__(self, model: torch.nn.Module, *, args: Any, optimizer: type, arguments: dict[str, Any]) -> Any:
        from transformers import Trainer

        taken = inspect.signature(optimizer).parameters
        given = {"lr": args.learning_rate, "eps": args.adam_epsilon, "weight_decay": args.weight_decay}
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
