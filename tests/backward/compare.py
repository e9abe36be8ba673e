"""Holds `step_in_backward` to `value_and_grad` and `step`."""

import warnings

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import lowbit_optax as lowbit
from tests import oracle
from tests.backward.models import TOKENS


def clipped(tx):
    return optax.chain(optax.clip_by_global_norm(0.01), tx)


def ordinary(loss, tx):
    def train_step(params, state, *args):
        value, grads = jax.value_and_grad(loss)(params, *args)
        return *lowbit.step(optax.with_extra_args_support(tx), grads, state, params, value=value), value

    return train_step


def assert_same_steps(loss, tx, params, held=None, steps=2, bound=1e-3):
    """Each step starts from the ordinary run's state, which also shows that a run can switch at any step."""
    ours, theirs = jax.jit(lowbit.step_in_backward(loss, tx)), jax.jit(ordinary(loss, tx))
    start, state = params, tx.init(params)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(steps):
            actual, expected = ours(params, state, TOKENS), theirs(params, state, TOKENS)
            chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
            assert actual[2] == pytest.approx(float(expected[2]), rel=1e-5)
            # A last bit of a gradient tips a code now and then. With another dither, half of them would differ.
            for ours_, theirs_ in zip(*(jax.tree.leaves(result[1]) for result in (actual, expected))):
                if ours_.dtype == jnp.uint8:
                    assert (ours_ != theirs_).mean() < 0.02
            params, state, _ = expected
    assert oracle.error(actual[0], params, start) < bound
    assert oracle.error(lowbit.dequantize(actual[1]), lowbit.dequantize(state)) < 1e-3
    messages = [str(warning.message) for warning in caught if "step_in_backward" in str(warning.message)]
    assert all(text in " ".join(messages) for text in held) if held else not messages
