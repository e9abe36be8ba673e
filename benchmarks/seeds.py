"""The speed of many small runs under `vmap`, beside float32 Optax. Run as `python -m benchmarks.seeds`."""

import functools
import statistics
import time

import jax
import numpy as np
import optax

import lowbit_optax as lowbit

SEEDS, STEPS, ROUNDS = 128, 20, 9
SHAPES = [(4, 64), (64,), (64, 64), (64,), (64, 2), (2,)]


def update(tx, grads, state, params):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def train(library, step, params, grads):
    """Clipped Adam on given gradients, so that the optimizer is all that is timed."""
    tx = optax.chain(optax.clip_by_global_norm(0.5), library.adam(1e-3, eps=1e-5))

    def advance(carry, grads):
        return step(tx, grads, carry[1], carry[0]), None

    return jax.lax.scan(advance, (params, tx.init(params)), grads)[0][0]


def main():
    rng = np.random.default_rng(0)
    params, grads = (
        [jax.device_put(rng.standard_normal((*leading, *shape), np.float32)) for shape in SHAPES]
        for leading in ((SEEDS,), (STEPS, SEEDS))
    )
    ways = {"Optax": (optax, update), "update": (lowbit, update), "step": (lowbit, lowbit.step)}
    runs = {
        way: jax.jit(jax.vmap(functools.partial(train, *parts), (0, 1))).lower(params, grads).compile()
        for way, parts in ways.items()
    }
    seconds = {way: [] for way in runs}
    for _ in range(ROUNDS):  # In turn, so that all meet the same noise.
        for way, run in runs.items():
            start = time.perf_counter()
            jax.block_until_ready(run(params, grads))
            seconds[way].append(time.perf_counter() - start)
    peer = statistics.median(seconds.pop("Optax"))
    speeds = ", ".join(f"{way} {peer / statistics.median(times):.2f}" for way, times in seconds.items())
    print(f"{SEEDS} seeds: Optax takes {peer / STEPS * 1e3:.2f} ms a step. Our speed over its: {speeds}")


if __name__ == "__main__":
    main()
