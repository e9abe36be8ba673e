"""Validation loss with each optimizer state, against float32 AdamW at its tuned rate and `b1`.

Run as `python -m benchmarks.training [TASK ...]`.
"""

import argparse
import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import bitsandbytes
import numpy as np
import scipy.stats
import torch
import torchao.optim

import lowbit_optax.torch as lowbit
from benchmarks import workloads

OPTIMIZERS = {
    "float32": functools.partial(torch.optim.AdamW, fused=True),
    "8 bits": functools.partial(lowbit.AdamW, bits=8),
    "4 bits": functools.partial(lowbit.AdamW, bits=4),
    "2 bits": functools.partial(lowbit.AdamW, bits=2),
    "bitsandbytes 8": bitsandbytes.optim.AdamW8bit,
    "torchao 4": torchao.optim.AdamW4bit,
}
DECAYS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98)
FIRST_TUNING_SEED = 100  # Past the compared seeds, so that tuning gives float32 no luck there.


class Setting(NamedTuple):
    rate: float
    b1: float

    def neighbours(self) -> list["Setting"]:
        place = DECAYS.index(self.b1)
        decays = DECAYS[max(place - 1, 0) : place + 2]
        return [Setting(self.rate * factor, self.b1) for factor in (0.5, 2)] + [Setting(self.rate, b) for b in decays]


@dataclasses.dataclass(frozen=True)
class Task:
    """`first` is where tuning starts, and `tuning_seeds` how many runs it takes the mean of."""

    workload: workloads.Workload
    steps: int
    seeds: int
    first: Setting
    tuning_seeds: int = 1
    device: str = "cpu"


TASKS = {
    "pretraining": Task(workloads.pretraining(batch=16, length=32, width=64), 2000, 4, Setting(4e-3, 0.8)),
    "full-batch": Task(workloads.glyph_compression(), 600, 5, Setting(8e-3, 0.9)),
    "convolution": Task(workloads.glyph_recognition(batch=32), 200, 16, Setting(8e-3, 0.7), tuning_seeds=4),
    "finetuning": Task(workloads.last_block_finetuning(batch=2), 100, 4, Setting(2e-3, 0.7)),
}


@functools.cache
def train(task: Task, optimizer_name: str, setting: Setting, seed: int) -> float:
    """The final validation loss, or infinity. The seed fixes the initial weights and the batches."""
    torch.manual_seed(seed)
    model, rng = task.workload.model().to(task.device), torch.Generator().manual_seed(seed)
    make = OPTIMIZERS[optimizer_name]
    optimizer = make(model.parameters(), lr=setting.rate, betas=(setting.b1, 0.999), weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / task.steps / 0.25, (1 - step / task.steps) / 0.75)
    )
    for _ in range(task.steps):
        optimizer.zero_grad()
        task.workload.loss(model, rng, False).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        rng.manual_seed(2**31)
        loss = np.mean([task.workload.loss(model, rng, True).item() for _ in range(40)])
    return loss if math.isfinite(loss) else math.inf


def tune(task: Task) -> Setting:
    """Doubles or halves float32's rate, or moves its `b1` a notch, until none of that helps."""

    def loss(setting: Setting) -> float:
        return np.mean([train(task, "float32", setting, FIRST_TUNING_SEED + i) for i in range(task.tuning_seeds)])

    setting = task.first
    while (best := min(setting, *setting.neighbours(), key=loss)) != setting:
        setting = best
    print("\nTuning:", ", ".join(f"{loss(x):.4f} at rate {x.rate:g} and b1 {x.b1}" for x in setting.neighbours()))
    return setting


def report(name: str, task: Task, setting: Setting, optimizers: Iterable[str]) -> None:
    print(f"\n{name}: {task.steps} steps, {task.seeds} seeds, rate {setting.rate:g}, b1 {setting.b1}\n")
    print("| State | Loss | Gap to float32, 95% interval |\n|---|--:|--:|")
    for optimizer in optimizers:
        losses, exact = (
            np.array([train(task, o, setting, seed) for seed in range(task.seeds)]) for o in (optimizer, "float32")
        )
        gaps = losses - exact
        margin = f" ± {scipy.stats.t.ppf(0.975, task.seeds - 1) * scipy.stats.sem(gaps):.4f}" if task.seeds > 1 else ""
        gap = "" if optimizer == "float32" else f"{gaps.mean():+.4f}{margin}"
        print(f"| {optimizer} | {losses.mean():.4f} | {gap} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}; by default all")
    parser.add_argument("--states", nargs="+", choices=OPTIMIZERS, default=OPTIMIZERS)
    args = parser.parse_args()
    if unknown := set(args.tasks) - set(TASKS):
        parser.error(f"unknown task {unknown.pop()!r}")
    torch.compiler.set_stance("force_eager")  # torchao would otherwise need a C++ compiler.
    for name in args.tasks or TASKS:
        report(name, TASKS[name], tune(TASKS[name]), args.states)


if __name__ == "__main__":
    main()
