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
from benchmarks.replay import relative_error, replay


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
}
RIVALS = {"8 bits": "bitsandbytes 8", "4 bits": "torchao 4"}


def report(run: str) -> None:
    tensors = recorded(run)
    gradients = np.stack(list(tensors.values()), 1)  # One parameter: no block spans two tensors.
    for b2 in (0.999, 0.95):
        print(f"\n{run}, b2 = {b2}\n\n| State |", *(f"{name} |" for name in tensors), "Geometric mean | Summed |")
        print("|---" * (len(tensors) + 3) + "|")
        exact, means = replay(optax.adam(1.0, b2=b2), gradients), {}
        for name, adam in ADAMS.items():
            updates = adam(gradients, b2)
            errors = list(map(relative_error, updates.swapaxes(0, 1), exact.swapaxes(0, 1)))
            summed = scipy.stats.gmean(list(map(relative_error, updates.sum(0), exact.sum(0))))
            means[name] = scipy.stats.gmean(errors)
            print(f"| {name} |", *(f"{error:.3g} |" for error in [*errors, means[name], summed]), flush=True)
        print("", *(f"{b} / {a}: {means[b] / means[a]:.2f}" for a, b in RIVALS.items()), sep="\n")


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
