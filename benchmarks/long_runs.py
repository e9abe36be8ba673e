"""The size of Adam's step against float32's after a long run, in regimes that would let a rounding bias build up.

Run as `python -m benchmarks.long_runs`. It fails if a size is out of bounds.
"""

import argparse
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

import lowbit_optax as lowbit

STEPS = 100_000
TOLERANCES = {8: 0.05, 4: 0.15}
COLUMNS = 128  # One block.

# Each regime's gradient at step `t`, from unit noise `x`. `coin` is uniform in [0, 1), and one to a block.
_COLUMN = np.arange(COLUMNS)
REGIMES = {
    "Noise": lambda t, x, coin: x,
    "Noise and a signal": lambda t, x, coin: x + 0.3,
    "Constant": lambda t, x, coin: jnp.ones_like(x),
    "Alternating sign": lambda t, x, coin: 1 - 2 * (t % 2) + 0.1 * x,
    "Every 89th step": lambda t, x, coin: x * (t % 89 == 0),
    "Every 144th step": lambda t, x, coin: x * (t % 144 == 0),
    "One step in 100": lambda t, x, coin: x * (coin < 1 / 100),
    "One step in 3,000": lambda t, x, coin: x * (coin < 1 / 3000),
    "One element in 200": lambda t, x, coin: x * (jnp.roll(x, 1, axis=1) > 2.58),
    "Half sleep for 20,000 steps at a time": lambda t, x, coin: x * ((_COLUMN % 2 == 1) | (t // 20_000 % 2 == 0)),
    "Half die": lambda t, x, coin: x * ((_COLUMN % 2 == 1) | (t < 100)),
    "Fading": lambda t, x, coin: x * jnp.exp(-t / 10_000),
    "A spike of 1e6 every 10,000 steps": lambda t, x, coin: x * jnp.where((t % 10_000 == 0) & (_COLUMN == 5), 1e6, 1),
    "Near 1e-15": lambda t, x, coin: x * 1e-15,
    "Near 1e-12": lambda t, x, coin: x * 1e-12,
    "Near 1e15": lambda t, x, coin: x * 1e15,
}


def relative_sizes(
    regimes: Sequence[str], steps: int, blocks: int, implementation: str | None = None, **settings: float
) -> dict[int, np.ndarray]:
    """For each width, the update's mean magnitude over float32's in the second half of the run, by regime and block.

    The columns of a block differ in scale by a factor of about 2,000.
    """
    ours = [lowbit.adam(1.0, bits=bits, min_size=0, implementation=implementation, **settings) for bits in TOLERANCES]
    optimizers = [optax.adam(1.0, **settings), *ours]
    rng = np.random.default_rng(0)
    scales = np.exp(1.5 * rng.standard_normal((blocks, COLUMNS), np.float32))
    # Drawing rows from a table is much cheaper than drawing every element.
    noise = jnp.asarray(rng.standard_normal((4096, COLUMNS), np.float32))
    params = jnp.zeros((len(regimes), blocks, COLUMNS))

    def step(carry, draw):
        (states, totals), (t, rows, coin) = carry, draw
        gradient = scales * jnp.stack([REGIMES[name](t, noise[rows], coin) for name in regimes])
        updates, states = zip(*(tx.update(gradient, state, params) for tx, state in zip(optimizers, states)))
        return (states, totals + (t >= steps // 2) * jnp.abs(jnp.stack(updates))), None

    start = tuple(tx.init(params) for tx in optimizers), jnp.zeros((len(optimizers), *params.shape))
    draws = np.arange(steps), rng.integers(len(noise), size=(steps, blocks)), rng.random((steps, blocks, 1), np.float32)
    (_, totals), _ = jax.lax.scan(step, start, draws)
    exact, *sizes = np.asarray(totals).sum(-1)
    return {bits: size / exact for bits, size in zip(TOLERANCES, sizes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--implementation", help="the back end, such as xla")
    parser.add_argument("--b1", type=float, default=0.9)
    parser.add_argument("--b2", type=float, default=0.999)
    sizes = relative_sizes(list(REGIMES), STEPS, blocks=4, **vars(parser.parse_args()))
    sizes = {bits: by_block.mean(1) for bits, by_block in sizes.items()}
    print("| Gradients |", *(f"`bits={bits}` |" for bits in sizes))
    print("|---" * (len(sizes) + 1) + "|")
    for regime, *row in zip(REGIMES, *sizes.values()):
        print(f"| {regime} |", *(f"{size:.2f} |" for size in row))
    for bits, tolerance in TOLERANCES.items():
        if not np.all(np.abs(sizes[bits] - 1) <= tolerance):
            sys.exit(f"At {bits} bits, a step's size is off by more than {tolerance:.0%}.")


if __name__ == "__main__":
    main()
