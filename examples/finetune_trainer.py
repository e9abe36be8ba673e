"""Fine-tunes distilgpt2 through Hugging Face's Trainer with torch's AdamW, then with 8-bit and 4-bit state.

Each low-bit run is also resumed from its halfway checkpoint, and must end on the same weights.

    python examples/finetune_trainer.py [--text FILE] [--steps 60]
"""

import argparse
import pathlib
import pydoc_data.topics
import tempfile
from collections.abc import Callable

import torch
import transformers

import lowbit_optax.torch as lowbit

MODEL = "distilbert/distilgpt2"


def finetune(
    model: torch.nn.Module, tokens: torch.Tensor, steps: int, bits: int | None, folder: str, resume: bool = False
) -> transformers.Trainer:
    """Trains on the rows of `tokens`, but for some that are held out. `bits=None` is Trainer's own AdamW."""
    args = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=2e-4,
        weight_decay=0.01,
        warmup_steps=steps // 10,
        per_device_train_batch_size=2,
        save_strategy="steps" if bits and not resume else "no",
        save_steps=steps // 2,
        logging_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        report_to="none",
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    held_out = rows[::10][:32]
    trainer = transformers.Trainer(
        model,
        args,
        train_dataset=[row for number, row in enumerate(rows) if number % 10],
        eval_dataset=held_out,
        optimizer_cls_and_kwargs=lowbit.for_trainer(args, bits=bits) if bits else None,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-{steps // 2}" if resume else None)
    return trainer


def compare(new_model: Callable[[], torch.nn.Module], tokens: torch.Tensor, steps: int) -> dict[int | None, float]:
    """The held-out loss after each run."""
    losses = {}
    for bits in (None, 8, 4):
        with tempfile.TemporaryDirectory() as folder:
            trainer = finetune(new_model(), tokens, steps, bits, folder)
            losses[bits] = trainer.evaluate()["eval_loss"]
            size = sum(x.nbytes for state in trainer.optimizer.state.values() for x in state.values())
            name = f"{bits}-bit AdamW" if bits else "torch's AdamW"
            print(f"{name}: held-out loss {losses[bits]:.4f}, state {size / 1e6:.1f} MB", flush=True)
            if bits:
                resumed = finetune(new_model(), tokens, steps, bits, folder, resume=True)
                torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)
                print(f"  resumed from step {steps // 2}: the same weights, bit for bit", flush=True)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=pathlib.Path, help="by default, Python's language reference")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    text = options.text.read_text() if options.text else "\n".join(dict.fromkeys(pydoc_data.topics.topics.values()))
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split()), verbose=False)["input_ids"]
    tokens = torch.tensor(ids[: len(ids) // 64 * 64]).reshape(-1, 64)

    def new_model() -> torch.nn.Module:
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL)

    with torch.no_grad():
        held_out = tokens[::10][:32]
        print(f"before: held-out loss {new_model()(held_out, labels=held_out).loss:.4f}", flush=True)
    compare(new_model, tokens, options.steps)


if __name__ == "__main__":
    main()
