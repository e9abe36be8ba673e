"""Inputs and comparisons that the tests share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import lowbit_optax as lowbit

SHAPES = {"matrix": (32, 256), "bias": (256,)}


def is_shape(node):
    return isinstance(node, tuple)


def normal(shapes=SHAPES, seed=0, dtype=jnp.float32):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda shape: jnp.asarray(rng.normal(size=shape).astype(dtype)), shapes, is_leaf=is_shape)


def like(params, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape).astype(x.dtype)), params)


def gradient(params, number):
    """A steady direction under noise, so that averages have something to find."""
    return jax.tree.map(
        lambda steady, noise: (0.5 * steady + noise).astype(noise.dtype), like(params, 1), like(params, 2 + number)
    )


def optax_step(tx, grads, state, params):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def train(tx, params, steps=5, step=lowbit.step, state=None, first=0):
    """The parameters and state after some steps."""
    state = tx.init(params) if state is None else state
    advance = jax.jit(functools.partial(step, tx))
    for number in range(first, first + steps):
        params, state = advance(gradient(params, number), state, params)
    return params, state


def flat(tree):
    return np.concatenate([np.asarray(x).astype(np.float64).ravel() for x in jax.tree.leaves(tree)])


def error(actual, expected, start=None):
    """The distance between two trees, relative to the second's distance from `start`."""
    return np.linalg.norm(flat(actual) - flat(expected)) / np.linalg.norm(
        flat(expected) - (0 if start is None else flat(start))
    )


def formats(state):
    """Each moment's format, by (path, moment)."""
    return {(row.path, row.moment): row.format for row in lowbit.summary(state).rows}


def bits_of(state, path):
    """The stored bits per weight of each of a parameter's moments, without the scales."""
    rows = [row for row in lowbit.summary(state).rows if row.path == path and row.float32_bytes]
    return {row.moment: int(32 * row.bytes / row.float32_bytes) for row in rows}
