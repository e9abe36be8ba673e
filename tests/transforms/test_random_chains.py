"""Random chains and wrappers take the weights where float32 Optax takes them."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lowbit_optax as lowbit
from tests import oracle

RATE, STEPS = 1e-4, 400  # A step is about the last place of a bfloat16 weight, or well under it once it is scaled.
START = jax.tree.map(lambda x: (0.03 * x).astype(jnp.bfloat16), oracle.normal({"matrix": (32, 136), "bias": (1024,)}))


def quantized(module, rule):
    return lowbit.quantize(rule) if module is lowbit else rule


def hand_written():
    """Momentum over the root of a sum of squares, as no library spells it."""

    def update(grads, state, params=None):
        mean = jax.tree.map(lambda m, g: m + 0.2 * (g - m), state["mean"], grads)
        square = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g**2, state["square"], grads)
        updates = jax.tree.map(lambda m, v: -RATE * m * jax.lax.rsqrt(v + 1e-6), mean, square)
        return updates, {"mean": mean, "square": square}

    zeros = optax.tree.zeros_like
    return optax.GradientTransformation(lambda params: {"mean": zeros(params), "square": zeros(params)}, update)


def accumulated(tx):
    steps = optax.MultiSteps(tx, 2)
    return optax.GradientTransformationExtraArgs(steps.init, steps.update)


# Each takes lowbit or optax.
OPTIMIZERS = [
    lambda m: m.adamw(optax.cosine_decay_schedule(RATE, 2 * STEPS), weight_decay=2.0),
    lambda m: m.sgd(RATE / 5, 0.8, nesterov=True),
    lambda m: m.rmsprop(RATE, momentum=0.5),
    lambda m: optax.chain(m.scale_by_adam(), optax.add_decayed_weights(1.0), optax.scale(-RATE)),
    lambda m: optax.chain(m.scale_by_rms(), m.trace(0.5), optax.scale(-RATE / 2)),
    lambda m: optax.inject_hyperparams(m.adam)(optax.linear_schedule(RATE, RATE / 4, STEPS)),
    lambda m: quantized(m, optax.nadam(RATE)),
    lambda m: quantized(m, hand_written()),
]
WRAPPERS = [
    lambda tx: optax.chain(optax.clip_by_global_norm(60.0), tx),
    lambda tx: optax.chain(optax.add_decayed_weights(3.0), tx),
    lambda tx: optax.chain(tx, optax.scale(0.6)),
    lambda tx: optax.chain(tx, optax.scale_by_schedule(optax.piecewise_constant_schedule(1.0, {STEPS // 4: 0.4}))),
    lambda tx: optax.chain(tx, optax.clip(RATE / 2)),
    lambda tx: optax.chain(tx, optax.ema(0.5)),
    lambda tx: optax.chain(tx, optax.contrib.reduce_on_plateau(factor=0.5, patience=40, min_scale=0.5)),
    accumulated,
    lambda tx: optax.apply_if_finite(tx, 1),
    lambda tx: optax.conditionally_mask(tx, lambda step: step % 4 > 0),
    lambda tx: optax.partition({"ours": tx, "plain": optax.sgd(RATE)}, {"matrix": "ours", "bias": "plain"}),
]
WAYS = [("bfloat16", "step"), ("float32", "update"), ("bfloat16", "update"), ("bfloat16", "step"), ("float32", "step")]


def chain(seed, module):
    choices = random.Random(seed)
    tx = OPTIMIZERS[seed % len(OPTIMIZERS)](module)
    for wrap in choices.sample(WRAPPERS, choices.randint(1, 3)):
        tx = wrap(optax.with_extra_args_support(tx))
    return tx


def update_and_apply(tx, grads, state, params, **extra):
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


@functools.cache
def gradients():
    """A steady direction under noise, in values that both types hold exactly."""
    steady, noise = oracle.like(START, 1), oracle.like(jax.tree.map(lambda x: np.stack([x] * STEPS), START), 2)
    return jax.tree.map(lambda steady, noise: steady + noise / 2, steady, noise)


def moved(tx, dtype, step):
    def advance(carry, grads):
        return step(tx, optax.tree.cast(grads, dtype), carry[1], carry[0], value=1.0), None

    tx, params = optax.with_extra_args_support(tx), optax.tree.cast(START, dtype)
    end = jax.lax.scan(advance, (params, tx.init(params)), gradients())[0][0]
    return {path: oracle.flat(end[path]) - oracle.flat(START[path]) for path in START}


@pytest.mark.grid
@pytest.mark.parametrize("optimizer", range(len(OPTIMIZERS)))
@pytest.mark.parametrize("draw", range(len(WAYS)))
def test_the_weights_end_where_optax_takes_them(optimizer, draw):
    seed, (dtype, way) = draw * len(OPTIMIZERS) + optimizer, WAYS[(optimizer + draw) % len(WAYS)]
    tx, expected = chain(seed, lowbit), moved(chain(seed, optax), "float32", update_and_apply)
    if way == "step":
        actual = moved(tx, dtype, lowbit.step)
    else:
        actual = moved(optax.chain(tx, lowbit.round_weights()), dtype, update_and_apply)
    for path in START:
        x, y = actual[path], expected[path]
        assert x @ y / (y @ y) == pytest.approx(1, abs=0.02)  # as far along the same way
        # Each rounding adds at most a quarter of the last place squared to the variance.
        last_place = 2.0**-7 * np.abs(oracle.flat(START[path])) * (dtype == "bfloat16")
        assert np.linalg.norm(x - y) < 0.02 * np.linalg.norm(y) + np.linalg.norm(last_place) * np.sqrt(STEPS / 4)
