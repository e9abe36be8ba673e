"""Validation loss with each optimizer state, against float32 AdamW at its tuned rate.

Run as `python -m benchmarks.training [TASK ...]`.
"""

import argparse
import dataclasses
import functools
import math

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
    "4 + 2 bits": functools.partial(lowbit.AdamW, bits={"mu": 4, "nu": 2}),
    "bitsandbytes 8": bitsandbytes.optim.AdamW8bit,
    "torchao 4": torchao.optim.AdamW4bit,
}
RAISED = (4, 16)  # Multiples of the tuned rate.
TUNING_SEED = 100  # Not among the compared seeds, so that tuning gives float32 no luck there.


@dataclasses.dataclass(frozen=True)
class Task:
    workload: workloads.Workload
    steps: int
    seeds: int
    first_rate: float


TASKS = {
    "pretraining": Task(workloads.pretraining(batch=16, length=32, width=64), steps=2000, seeds=6, first_rate=4e-3),
    "convolution": Task(workloads.glyph_recognition(batch=32), steps=200, seeds=30, first_rate=2e-3),
    "finetuning": Task(workloads.last_block_finetuning(batch=2), steps=100, seeds=5, first_rate=5e-4),
}


@functools.cache
def train(task: Task, optimizer_name: str, rate: float, seed: int) -> float:
    """The final validation loss, or infinity. The seed fixes the initial weights and the batches."""
    torch.manual_seed(seed)
    model, rng = task.workload.model(), torch.Generator().manual_seed(seed)
    optimizer = OPTIMIZERS[optimizer_name](model.parameters(), lr=rate, weight_decay=0.01)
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


def tune(task: Task) -> float:
    """Doubles or halves float32's rate until neither helps."""
    rate = task.first_rate
    while (best := min(rate, rate / 2, rate * 2, key=lambda r: train(task, "float32", r, TUNING_SEED))) != rate:
        rate = best
    return rate


def report(name: str, task: Task) -> None:
    rate = tune(task)
    print(f"\n{name}: {task.steps} steps, {task.seeds} seeds, tuned rate {rate:g}\n")
    print("| State | Loss | Gap to float32, 95% interval |", *(f"Loss at {k} x rate |" for k in RAISED))
    print("|---" * (3 + len(RAISED)) + "|")
    for optimizer in OPTIMIZERS:
        losses, exact = (np.array([train(task, o, rate, s) for s in range(task.seeds)]) for o in (optimizer, "float32"))
        gaps = losses - exact
        margin = scipy.stats.t.ppf(0.975, task.seeds - 1) * scipy.stats.sem(gaps)
        gap = "" if optimizer == "float32" else f"{gaps.mean():+.4f} ± {margin:.4f}"
        raised = (f"{train(task, optimizer, k * rate, 0):.3f} |" for k in RAISED)
        print(f"| {optimizer} | {losses.mean():.4f} | {gap} |", *raised, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}; by default all")
    names = parser.parse_args().tasks or TASKS
    if unknown := set(names) - set(TASKS):
        parser.error(f"unknown task {unknown.pop()!r}")
    torch.compiler.set_stance("force_eager")  # torchao would otherwise need a C++ compiler.
    for name in names:
        report(name, TASKS[name])


if __name__ == "__main__":
    main()
