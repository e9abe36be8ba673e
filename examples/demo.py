"""Trains one Flax transformer three times, with AdamW's state in 32, 8 and 4 bits."""

import argparse
import pathlib
import time
from typing import NamedTuple

import jax
import matplotlib.figure
import numpy as np
import optax
import tqdm

import lowbit_optax as lowbit
from examples.transformer import CONTEXT, Transformer, batches, read_text


class Result(NamedTuple):
    losses: list[float]
    validation: float
    report: lowbit.Summary
    seconds: float


def train(name, tx, data, steps):
    model, held_out = Transformer(), len(data) // 10
    params = jax.jit(model.init)(jax.random.key(0), np.zeros((1, CONTEXT), np.int32))["params"]
    state = tx.init(params)
    # Two functions, so that the optimizer can be timed alone. Normally one jit holds both.
    gradient = jax.jit(jax.value_and_grad(model.loss))
    step = jax.jit(lambda params, state, grads: lowbit.step(tx, grads, state, params), donate_argnums=(0, 1))

    losses, seconds = [], []
    progress = tqdm.tqdm(batches(data[:-held_out], steps, 16), name, steps)
    for batch in progress:
        loss, grads = jax.block_until_ready(gradient(params, batch))
        start = time.perf_counter()
        params, state = jax.block_until_ready(step(params, state, grads))
        seconds.append(time.perf_counter() - start)
        losses.append(float(loss))
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    validation = np.mean([gradient(params, batch)[0] for batch in batches(data[-held_out:], 16, 16)])
    return Result(losses, validation, lowbit.summary(state), np.median(seconds))


def plot(results, path):
    figure = matplotlib.figure.Figure((11, 3.4), layout="constrained")
    curves, sizes, times = figure.subplots(1, 3, width_ratios=[2, 1, 1])
    for name, result in results.items():
        window = max(len(result.losses) // 25, 1)
        smooth = np.convolve(result.losses, np.ones(window) / window, "valid")
        curves.plot(np.arange(window, len(result.losses) + 1), smooth, label=name)
        sizes.bar(name, result.report.bytes / 1e6)
        times.bar(name, result.seconds * 1e3)
    curves.set(title="Training loss", xlabel="step", ylabel="nats per byte")
    curves.legend()
    sizes.set(title="Optimizer state", ylabel="MB")
    times.set(title="Optimizer step", ylabel="ms")
    figure.savefig(path, dpi=120)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", help="a text file; by default Python's documentation topics")
    parser.add_argument("--steps", type=int, default=700)
    parser.add_argument("--plot", type=pathlib.Path, default=pathlib.Path("out/demo.png"))
    args = parser.parse_args(argv)
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    try:
        data = read_text(args.text)
        args.plot.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    rate = optax.warmup_cosine_decay_schedule(0, 3e-3, args.steps // 10, args.steps)
    optimizers = {"32-bit": optax.adamw(rate), "8-bit": lowbit.adamw(rate), "4-bit": lowbit.adamw(rate, bits=4)}
    results = {name: train(name, tx, data, args.steps) for name, tx in optimizers.items()}

    print(f"\n{results['4-bit'].report}\n\n{'':8}{'validation loss':>16}{'state, MB':>12}{'step, ms':>11}")
    for name, result in results.items():
        print(f"{name:8}{result.validation:16.3f}{result.report.bytes / 1e6:12.2f}{result.seconds * 1e3:11.2f}")
    plot(results, args.plot)
    print(f"\nThe plot is in {args.plot}.")
    return results


if __name__ == "__main__":
    main()
