"""Random programs around a kernel's state give what plain JAX gives, and so do their derivatives."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from lowbit_optax import fusion
from lowbit_optax.blocks import Layout
from lowbit_optax.formats import EXACT, Codec
from tests import oracle

SHAPE = (6, 200)  # Each row ends in a short block.
CODEC, LAYOUT = Codec((EXACT,), (None,)), Layout.of(SHAPE, 128)


def branch(x, y, rate, number):
    """The side that is not taken has the root of a negative number."""
    return lax.cond(rate > number, lambda: jnp.sqrt(x * x + 1) * number, lambda: y - x) + lax.cond(
        rate < 0, lambda: jnp.sqrt(-1 - x * x), lambda: y
    )


# Each takes two arrays, a traced scalar and a Python number. None makes values or derivatives large.
OPERATIONS = {
    "average": lambda x, y, rate, number: number * x + (1 - number) * y,
    "product": lambda x, y, rate, number: x * y / (1 + jnp.abs(y)),
    "rate": lambda x, y, rate, number: x / (1 + rate) - rate**2 * y,
    "roots": lambda x, y, rate, number: x * lax.rsqrt(y**2 + number) + jnp.sqrt(jnp.square(x) + 1),
    "inverse power": lambda x, y, rate, number: y * (1 + x**2) ** -2,
    "extremes": lambda x, y, rate, number: jnp.maximum(x, number) - jnp.minimum(y, rate),
    "clamp": lambda x, y, rate, number: lax.clamp(-number, x, number) + y,
    "where": lambda x, y, rate, number: jnp.where((x > number) | ~jnp.isfinite(y), -x, y),
    "sign": lambda x, y, rate, number: jnp.sign(jnp.where(x > number, x, 0)) * y + jnp.sign(x - lax.stop_gradient(x)),
    "stop_gradient": lambda x, y, rate, number: x / lax.stop_gradient(1 + y * y),
    "cond": branch,
    "norm": lambda x, y, rate, number: x / jnp.sqrt(jnp.mean(y * y) + number),
    "rows": lambda x, y, rate, number: x - jnp.mean(y, 1, keepdims=True),
    "columns": lambda x, y, rate, number: x / (1 + jnp.abs(y).max(0)),
    "not in kernels": lambda x, y, rate, number: jnp.tanh(x) + jnp.flip(y, 0),
    "matrix": lambda x, y, rate, number: (x @ y.T / SHAPE[1]) @ jnp.sin(y) / SHAPE[0],
    "custom derivative": lambda x, y, rate, number: jax.nn.relu(x - number) + y,
    "jit": lambda x, y, rate, number: jax.jit(lambda x, y: number * x - y)(x, y),
    "loop": lambda x, y, rate, number: lax.fori_loop(0, 2, lambda _, x: number * x + y / 2, x),
}


def program(seed, numbers):
    """A function from a moment, an array and a scalar to the new moment and an array. `numbers` seeds its constants."""

    def function(moment, array, rate):
        choices, constants = random.Random(seed), random.Random(numbers)
        names = [*list(OPERATIONS)[seed % 5 :: 5], *choices.sample(list(OPERATIONS), 3)]  # Five seeds try them all.
        values = [array, moment]
        for name in choices.sample(names, len(names)):
            values.append(OPERATIONS[name](values[-1], choices.choice(values[:-1]), rate, constants.uniform(0.2, 0.9)))
        return choices.choice(values[2:]), values[-1]

    return function


def in_kernels(function, implementation):
    @fusion.fuse
    def fused(stored, array, rate):
        old = fusion.Encoded([stored], [None])
        moment, result = function(*fusion.decode(CODEC, LAYOUT, old, "w", implementation), array, rate)
        return fusion.encode(CODEC, LAYOUT, [moment], old, jnp.uint32(0), 0, implementation).codes[0], result

    return fused


def assert_close(actual, expected):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.all(np.isfinite(y))
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=2e-5 * np.abs(y).max())


def arguments(seed):
    return *oracle.normal([SHAPE, SHAPE], seed), jnp.float32(0.55)


@pytest.mark.grid
@pytest.mark.parametrize("implementation", ["cpu", "xla"])
@pytest.mark.parametrize("seed", range(5))
def test_values(seed, implementation):
    for numbers in range(2):  # The second program differs only in its constants, and may share the first one's code.
        function = program(seed, numbers)
        assert_close(in_kernels(function, implementation)(*arguments(seed)), jax.jit(function)(*arguments(seed)))


@pytest.mark.parametrize("seed", range(5))
def test_derivatives(seed):
    def derivatives(function):
        args, directions = arguments(seed), arguments(seed + 100)
        return jax.jvp(function, args, directions), jax.vjp(function, *args)[1](directions[:2])

    function = program(seed, 0)
    assert_close(jax.jit(lambda: derivatives(in_kernels(function, None)))(), jax.jit(lambda: derivatives(function))())
