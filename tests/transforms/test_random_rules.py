"""Rules put together by chance end where they do under float32 Optax."""

import functools
import random

import jax
import jax.numpy as jnp
import optax

import lowbit_optax as lowbit
from tests import oracle
from tests.transforms import rules
from tests.transforms.rules import RATE, ROTATION

INPUTS = [
    lambda g, p: g,
    lambda g, p: g + 0.01 * p,
    lambda g, p: jnp.clip(g, -0.5, 0.5),
    lambda g, p: jnp.nan_to_num(g),
    lambda g, p: g / jnp.maximum(jnp.linalg.norm(g) / 20, 1),
]
BLENDS = [
    rules.blend,
    lambda old, new, decay: old + (new - old) * (1 - decay),
    lambda old, new, decay: old - (1 - decay) * (old - new),
    lambda old, new, decay: jax.vmap(rules.blend, (0, 0, None))(old, new, decay),
]
DECAYS = [
    lambda rate, t: rate,
    lambda rate, t: rate,
    lambda rate, t: rate * (1 - rate ** (t - 1)) / (1 - rate**t),
    lambda rate, t: jnp.minimum(rate, 1 - 1 / t),
]
SQUARES = [lambda g: g * g, lambda g: g**2.0, jnp.square, lambda g: jnp.abs(g) * jnp.abs(g)]
BASES = [(lambda x: x,) * 2, (lambda x: x,) * 2, (lambda x: x @ ROTATION, lambda x: x @ ROTATION.T)]
# When the statistic takes a gradient in. It is first used at step 21.
GATES = [
    lambda t, new, old: new,
    lambda t, new, old: new,
    lambda t, new, old: jnp.where(t > 10, new, old),
    lambda t, new, old: jax.lax.cond(t % 2 == 0, lambda: new, lambda: old),
    lambda t, new, old: (t > 5) * new,
]
STEPS = [
    lambda m, v, g: m / (jnp.sqrt(v) + 1e-8),
    lambda m, v, g: m * jax.lax.rsqrt(v + 1e-12),
    lambda m, v, g: jnp.arctan2(m, v**0.5),
    lambda m, v, g: (0.9 * m + 0.1 * g) / jnp.maximum(jnp.sqrt(v), 1e-6),
]
# What a third array holds, and what it then adds to the update.
THIRDS = [
    lambda x, p, u, g, t: (x, 0),
    lambda x, p, u, g, t: (x := rules.blend(x, p + u, 1 - 1 / t), 0.05 * (x - p)),
    lambda x, p, u, g, t: (x := jnp.where(t == 1, p, x) + u, x - p - u),
    lambda x, p, u, g, t: (x := rules.blend(x, u, 0.8), x),
    lambda x, p, u, g, t: (x := x + g, -1e-4 * x),
    lambda x, p, u, g, t: (g, -1e-3 * (g - x)),
]
WRAPPERS = [
    lambda tx: tx,
    lambda tx: optax.chain(optax.clip_by_global_norm(20.0), tx, optax.scale_by_schedule(lambda t: 1 - t / 200)),
    lambda tx: optax.MultiSteps(tx, 2),
    lambda tx: optax.apply_if_finite(tx, 3),
    lambda tx: optax.conditionally_mask(tx, lambda t: t % 3 > 0),
]


def random_rule(seed):
    pick = random.Random(seed).choice
    prepare, first, second, square = pick(INPUTS), pick(BLENDS), pick(BLENDS), pick(SQUARES)
    b1, b2 = (functools.partial(pick(DECAYS), pick(rates)) for rates in ([0.8, 0.9, 0.97], [0.95, 0.99]))
    (there, back), gate, direction, third = pick(BASES), pick(GATES), pick(STEPS), pick(THIRDS)

    def step(g, p, t, m, v, x):
        g = prepare(g, p)
        m, v = first(m, g, b1(t)), gate(t, second(v, square(there(g)), b2(t)), v)
        update = jnp.where(t > 20, -RATE * back(direction(there(m), v, there(g))), -0.01 * m)
        x, more = third(x, p, update, g, t)
        return update + more, m, v, x

    return pick(WRAPPERS)(rules.by_leaf(step, "mvx", pick(["trees", "lists", "records"])))


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(60 if metafunc.config.getoption("whole_grids") else 6))


def test_a_random_rule(seed):
    # Rounding error shrinks with the width. That of a wrong guess need not.
    bits, bound = [(8, 0.05), (8, 0.05), (16, 0.002), (8, 0.05), (16, 0.002)][seed % 5]
    backend, dtype = [None, "xla"][seed % 2], [jnp.float32, jnp.float32, jnp.bfloat16][seed % 3]
    plain = random_rule(seed)
    actual, state = rules.fit(
        lowbit.quantize(plain, bits=bits, implementation=backend, weight_rounding="kahan"), 80, dtype
    )
    assert "float32" not in {rules.formats(state)[name] for name in "mv"}
    expected, _ = rules.fit(plain, 80)
    # No run with 16-bit weights can end nearer than the nearest of them.
    floor = oracle.error(optax.tree.cast(expected, dtype), expected, rules.start())
    assert oracle.error(actual, expected, rules.start()) < bound + 2 * floor < 0.3
