"""Hand-written rules, and a small problem to try them on."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import lowbit_optax as lowbit
from tests import oracle

SHAPES = {"a": (32, 128), "b": (32, 128)}
RATE = 3e-3
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(128, 128)))[0].astype(np.float32)


def by_leaf(step, names="mv", layout="trees", zeros=jnp.zeros_like):
    """A rule from `step(gradient, weight, count, *state, **extra)`, which gives the update and then the new state."""

    def pack(params, rows):
        structure = jax.tree.structure(params)
        if layout == "records":
            return structure.unflatten([dict(zip(names, row)) for row in rows])
        columns = {name: list(column) for name, column in zip(names, zip(*rows))}
        return columns if layout == "lists" else {name: structure.unflatten(x) for name, x in columns.items()}

    def unpack(params, moments):
        if layout == "records":
            return [[record[name] for name in names] for record in jax.tree.structure(params).flatten_up_to(moments)]
        return zip(*(jax.tree.leaves(moments[name]) for name in names))

    def init(params):
        return jnp.zeros((), jnp.int32), pack(params, [[zeros(x) for _ in names] for x in jax.tree.leaves(params)])

    def update(grads, state, params, **extra):
        count, leaves = state[0] + 1, zip(jax.tree.leaves(grads), jax.tree.leaves(params), unpack(grads, state[1]))
        results = [step(g, p, count, *row, **extra) for g, p, row in leaves]
        updates = jax.tree.structure(grads).unflatten([result[0] for result in results])
        return updates, (count, pack(grads, [result[1:] for result in results]))

    return optax.GradientTransformationExtraArgs(init, update)


def blend(old, new, decay):
    return decay * old + (1 - decay) * new


def normalized(m, v):
    return -RATE * m / (jnp.sqrt(v) + 1e-8)


def adam(g, p, t, m, v, **_):
    m, v = blend(m, g, 0.9), blend(v, g * g, 0.99)
    return normalized(m, v), m, v


def start(dtype=jnp.float32):
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(dtype), oracle.normal(SHAPES))


@functools.cache
def _problem(steps):
    rng = np.random.default_rng(5)
    curvature = rng.lognormal(0, 0.5, 128).astype(np.float32)
    target = jax.tree.map(lambda x, y: np.asarray(x) + 0.3 * np.asarray(y), start(), oracle.like(start(), 1))
    return curvature, target, rng.normal(0, 0.05, (steps, 32, 128)).astype(np.float32)


def fit(tx, steps=60, dtype=jnp.float32, **extra):
    """The weights and the state after some steps on a noisy bowl."""
    curvature, target, noises = _problem(steps)

    def advance(carry, noise):
        params, state = carry
        grads = jax.tree.map(lambda p, goal: curvature * (p.astype(jnp.float32) - goal) + noise, params, target)
        return lowbit.step(tx, grads, state, params, **extra), None

    return jax.lax.scan(advance, (start(dtype), tx.init(start(dtype))), noises)[0]


def formats(state):
    """The format of each moment of the first parameter."""
    rows = [row for row in lowbit.summary(state).rows if row.moment]
    return {row.moment: row.format for row in rows if row.path == rows[0].path}
