"""The error of Adam's update against float32, on recorded gradients, beside bitsandbytes and torchao.

Run as `python -m benchmarks.fidelity [RUN ...]`. The first time, it trains the models to record their gradients.
"""

import argparse
import functools

import bitsandbytes
import numpy as np
import optax
import scipy.stats
import torch
import torchao.optim

import lowbit_optax as lowbit
from benchmarks.gradients import RUNS, recorded
from benchmarks.replay import relative_error, replay, summed


def ours(bits, gradients: np.ndarray, b2: float) -> np.ndarray:
    return replay(lowbit.adam(1.0, b2=b2, bits=bits), gradients)


def peer(optimizer_class, gradients: np.ndarray, b2: float) -> np.ndarray:
    """A torch optimizer's updates: what one step makes of weights that are zero."""
    weights = torch.nn.Parameter(torch.zeros(gradients.shape[1:]))
    optimizer = optimizer_class([weights], lr=1.0, betas=(0.9, b2), weight_decay=0.0)
    updates = np.empty_like(gradients)
    for step, gradient in enumerate(gradients):
        weights.data.zero_()
        weights.grad = torch.tensor(gradient)
        optimizer.step()
        updates[step] = weights.detach().numpy()
    return updates


ADAMS = {
    "16 bits": functools.partial(ours, 16),
    "bfloat16": functools.partial(ours, "bfloat16"),
    "8 bits": functools.partial(ours, 8),
    "fp8": functools.partial(ours, "fp8"),
    "bitsandbytes 8": functools.partial(peer, bitsandbytes.optim.AdamW8bit),
    "torchao 8": functools.partial(peer, torchao.optim.AdamW8bit),
    "4 bits": functools.partial(ours, 4),
    "torchao 4": functools.partial(peer, torchao.optim.AdamW4bit),
    "4 + 2 bits": functools.partial(ours, {"mu": 4, "nu": 2}),
    "2 bits": functools.partial(ours, 2),
}
RIVALS = {"8 bits": "bitsandbytes 8", "4 bits": "torchao 4", "2 bits": "torchao 4"}


def mean_error(updates: np.ndarray, exact: np.ndarray) -> float:
    """The geometric mean over the tensors, which lie along the second axis."""
    return scipy.stats.gmean(list(map(relative_error, updates.swapaxes(0, 1), exact.swapaxes(0, 1))))


def report(run: str) -> None:
    gradients = np.stack(list(recorded(run).values()), 1)  # One parameter: no block spans two tensors.
    for b2 in (0.999, 0.95):
        print(f"\n{run}, b2 = {b2}\n\n| State | Each step | Summed over 100 steps |\n|---|--:|--:|")
        exact, errors = replay(optax.adam(1.0, b2=b2), gradients), {}
        for name, adam in ADAMS.items():
            updates = adam(gradients, b2)
            errors[name] = np.array([mean_error(updates, exact), mean_error(summed(updates), summed(exact))])
            print(f"| {name} |", *(f"{error:.3g} |" for error in errors[name]), flush=True)
        for name, rival in RIVALS.items():
            print(f"| {rival} over {name} |", *(f"{ratio:.2f} |" for ratio in errors[rival] / errors[name]))

    print(f"\n{run}, accumulated\n\n| Micro-steps | 16 bits | 8 bits |\n|---|--:|--:|")
    for every in (4, 64):
        exact = replay(optax.MultiSteps(optax.adam(1.0), every), gradients)
        updates = (replay(lowbit.accumulate(optax.adam(1.0), every, bits=bits), gradients) for bits in (16, 8))
        print(f"| {every} |", *(f"{mean_error(x, exact):.2g} |" for x in updates), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"any of {', '.join(RUNS)}; by default all")
    runs = parser.parse_args().runs or RUNS
    if unknown := set(runs) - set(RUNS):
        parser.error(f"unknown run {unknown.pop()!r}")
    torch.compiler.set_stance("force_eager")  # torchao would otherwise need a C++ compiler.
    for run in runs:
        report(run)


if __name__ == "__main__":
    main()
