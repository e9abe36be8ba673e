"""Every optimizer, format, interface and kind of model, each beside its float32 Optax counterpart.

Run as `python -m benchmarks.speed_table [TABLE ...]`. The two sides of a row take turns in one process.
"""

import argparse
import functools
import gc
import math

import jax
import numpy as np
import optax
import optax.contrib
import torch

import lowbit_optax as lowbit
from benchmarks.speed_runners import in_jax, in_torch, race, stepping
from benchmarks.speed_shapes import MODELS
from examples.transformer import Transformer

RULES = {name: {} for name in ("adamw", "ademamix", "amsgrad", "lion", "rmsprop", "adagrad", "lamb", "lars")}
RULES |= {"sgd": {"momentum": 0.9}, "muon": {}}


def row(label, model, ours, theirs, interface="step", dtype="float32"):
    """Optax's side always has float32 weights, since with 16-bit weights it would keep 16-bit state."""
    shapes = MODELS[model]
    gc.collect()
    if interface == "torch":
        runs = in_torch(ours, shapes, dtype), in_torch(theirs, shapes)
    else:
        runs = in_jax(ours, shapes, interface, dtype), in_jax(theirs, shapes, interface.replace("step", "update"))
    compare(label, runs, sum(map(math.prod, shapes)))


def compare(label, runs, weights):
    first, later = race(runs)
    spare = ", ".join(f"{run.temporaries() / weights:.2f}" for run in runs if hasattr(run, "temporaries"))
    times = f"{later[0] / weights * 1e9:.2f}, {later[1] / weights * 1e9:.2f}"
    print(f"| {label} | {times} | {later[0] / later[1]:.2f} | {first[0]:.1f}, {first[1]:.1f} | {spare} |", flush=True)
    jax.clear_caches()


def optimizers():
    for name, arguments in RULES.items():
        plain = getattr(optax, name, None) or getattr(optax.contrib, name)
        for bits in (8, 4):
            ours = getattr(lowbit, name)(1e-3, bits=bits, **arguments)
            row(f"{name}, {bits}", "small" if name == "muon" else "medium", ours, plain(1e-3, **arguments))
    clip = optax.clip_by_global_norm(1.0)
    row("clip, then adamw, 8", "medium", optax.chain(clip, lowbit.adamw(1e-3)), optax.chain(clip, optax.adamw(1e-3)))


def formats():
    for bits in (2, {"mu": 4, "nu": 2}, 16, "fp8", "bfloat16", "rank1", "factored"):
        row(f"adamw, {bits}", "medium", lowbit.adamw(1e-3, bits=bits), optax.adamw(1e-3))
    for mode in ("nearest", "stochastic", "kahan", "residual8"):
        ours = lowbit.adamw(1e-3, weight_rounding=mode)
        row(f"adamw, 8, bfloat16 weights, {mode}", "medium", ours, optax.adamw(1e-3), dtype="bfloat16")
    ours = lowbit.anyprecision_adamw(1e-3, use_kahan_summation=True)
    row("anyprecision, bfloat16 weights, kahan", "medium", ours, optax.adamw(1e-3), dtype="bfloat16")


def interfaces():
    for dtype in ("float32", "bfloat16"):
        for interface in ("update", "linen", "nnx"):
            row(f"{interface}, {dtype}", "medium", lowbit.adamw(1e-3), optax.adamw(1e-3), interface, dtype)
        fused = functools.partial(torch.optim.AdamW, fused=True)
        row(f"torch, {dtype}, against torch's fused", "medium", lowbit.torch.AdamW, fused, "torch", dtype)
    row("torch, 240 tensors of 40 shapes, against torch's fused", "varied", lowbit.torch.AdamW, fused, "torch")


def wrappers():
    wrap = {
        "MultiSteps": lambda tx: optax.MultiSteps(tx, 4),
        "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 4),
    }
    for name, wrapper in wrap.items():
        row(name, "medium", wrapper(lowbit.adamw(1e-3)), wrapper(optax.adamw(1e-3)))
    ours = lowbit.accumulate(lowbit.adamw(1e-3), 4)
    row("accumulate, against MultiSteps", "medium", ours, wrap["MultiSteps"](optax.adamw(1e-3)))


def training():
    """Whole training steps on 8 tokens, so that the optimizer is most of each."""
    model, batch = Transformer(width=768, layers=4), np.arange(9)[None]
    params = jax.jit(model.init)(jax.random.key(0), batch[:, :-1])["params"]
    for label, first in (("adamw", optax.identity()), ("clip, then adamw", optax.clip_by_global_norm(1.0))):
        for interface in ("step", "update"):
            sides = (lowbit.adamw(1e-3), interface), (optax.adamw(1e-3), "update")
            runs = [
                stepping(
                    optax.chain(first, tx),
                    jax.tree.map(jax.numpy.copy, params),
                    lambda params, x: jax.grad(model.loss)(params, x),
                    batch,
                    how,
                )
                for tx, how in sides
            ]
            compare(f"{label}, {interface}", runs, optax.tree.size(params))


def models():
    for model in ("resnet50", "embedding", "small", "tiny", "medium x10"):
        row(model, model, lowbit.adamw(1e-3), optax.adamw(1e-3))


def limit():
    """What memory allows: a scaling in place, which reads and writes 8 bytes per weight."""
    array = torch.ones(2**27)
    _, (seconds,) = race([lambda: array.mul_(1.0)])
    print(f"\nMemory moves {8 * 2**27 / seconds / 1e9:.0f} GB/s: {2 * seconds / 2**27 * 1e9:.2f} ns for 16 bytes.")


def main():
    tables = {table.__name__: table for table in (optimizers, formats, interfaces, wrappers, training, models)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables), help=f"of {', '.join(tables)}")
    for name in parser.parse_args().tables:
        print(f"\n| {name.title()} | ns per weight | Ratio | First step, s | Temporary bytes per weight |")
        print("|---|--:|--:|--:|--:|")
        tables[name]()
    limit()


if __name__ == "__main__":
    main()
