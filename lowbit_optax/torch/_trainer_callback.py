"""Steps during backward while a Trainer trains. It imports transformers, so it is imported only on request."""

import contextlib
from typing import Any, Literal

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .optimizers import Named


class StepInBackward(TrainerCallback):
    """Trainer finds no gradients to clip, so the optimizer clips its accumulators, and their norm goes in the logs."""

    def __init__(self, optimizer: Named, args: TrainingArguments, bits: Literal[8, 16] | None) -> None:
        if args.fp16 or args.deepspeed:
            raise ValueError("step_in_backward frees the gradients that fp16=True and DeepSpeed need. bf16=True works.")
        if bits and not (args.gradient_accumulation_steps > 1 or args.max_grad_norm > 0):
            raise ValueError("accumulator_bits has no effect without gradient_accumulation_steps or max_grad_norm.")
        self._optimizer, self._bits, self._hooks = optimizer, bits, contextlib.ExitStack()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """By now FSDP2 has swapped the parameters for those that will get gradients."""
        self._close()  # after a run that raised
        self._hooks = self._optimizer.step_in_backward(
            accumulate=args.gradient_accumulation_steps > 1,
            max_grad_norm=args.max_grad_norm if args.max_grad_norm > 0 else None,
            bits=self._bits,
        )

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        norm = self._optimizer.grad_norm
        for logs in (kwargs["logs"], state.log_history[-1]):
            if norm is None:
                logs.pop("grad_norm", None)  # Without accumulators it is never known, and Trainer's zero would mislead.
            elif "grad_norm" in logs:
                logs["grad_norm"] = norm.item()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._close()

    def _close(self) -> None:
        self._optimizer.zero_grad()
        self._hooks.close()
