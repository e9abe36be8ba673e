"""AdamW's step time and peak memory, beside Optax, torch's fused AdamW, bitsandbytes and torchao.

Run as `python -m benchmarks.speed [MODEL ...]`. Each optimizer gets a process of its own, so that its peak is its own.
"""

import argparse
import concurrent.futures
import math
import multiprocessing
import resource
import sys

from benchmarks.speed_runners import in_jax, in_torch, race
from benchmarks.speed_shapes import MODELS

OURS = {
    "8-bit, step": (8, "step"),
    "4-bit, step": (4, "step"),
    "2-bit, step": (2, "step"),
    "8-bit, update": (8, "update"),
    "4-bit, update": (4, "update"),
}
PEERS = ["optax.adamw", "torch fused AdamW", "bitsandbytes AdamW8bit", "torchao AdamW8bit", "torchao AdamW4bit"]
# Ours, the peer, and how many times as fast ours is meant to be on large tensors.
TARGETS = [
    ("8-bit, step", "bitsandbytes AdamW8bit", 20),
    ("8-bit, update", "bitsandbytes AdamW8bit", 12),
    ("8-bit, step", "optax.adamw", 1.5),
    ("4-bit, step", "optax.adamw", 1),
    ("8-bit, step", "torch fused AdamW", 1.2),
    ("4-bit, step", "torch fused AdamW", 1),
    ("2-bit, step", "torch fused AdamW", 1),
]


def runner(name, shapes):
    if name in OURS or name == "optax.adamw":
        import optax

        import lowbit_optax as lowbit

        bits, interface = OURS.get(name, (None, "update"))
        return in_jax(lowbit.adamw(1e-3, bits=bits) if bits else optax.adamw(1e-3), shapes, interface)
    library, _, kind = name.partition(" ")
    if library == "torch":
        import torch

        return in_torch(lambda params: torch.optim.AdamW(params, fused=True), shapes)
    return in_torch(getattr(__import__(f"{library}.optim").optim, kind), shapes)


def measure(name, model):
    """Seconds for the first step and for later ones, and the process's peak bytes."""
    (first,), (later,) = race([runner(name, MODELS[model])], budget=3)
    return first, later, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def report(model, names):
    weights = sum(map(math.prod, MODELS[model]))
    print(f"\n{model}: {weights:,} float32 weights in {len(MODELS[model])} tensors\n")
    print("| Optimizer | ms per step | ns per weight | First step, s | Peak process MB |\n|---|--:|--:|--:|--:|")
    times = {}
    for name in names:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            first, times[name], peak = pool.submit(measure, name, model).result()
        row = f"{times[name] * 1e3:.1f} | {times[name] / weights * 1e9:.2f} | {first:.1f} | {peak / 1e6:.0f}"
        print(f"| {name} | {row} |", flush=True)
    print()
    for ours, peer, target in TARGETS:
        if ours in times and peer in times:
            print(f"{ours} is {times[peer] / times[ours]:.2f} times as fast as {peer} (target {target})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["gpt2", "ragged"], help=f"of {', '.join(MODELS)}")
    parser.add_argument("--without", nargs="*", default=[], help="libraries to leave out, such as torchao")
    args = parser.parse_args()
    for model in args.models:
        report(model, [name for name in [*OURS, *PEERS] if name.split()[0] not in args.without])


if __name__ == "__main__":
    main()
