"""`quantize` over optimizers that it knows nothing of."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import lowbit_optax as lowbit
from benchmarks import optax_sweep
from tests import oracle


def check_training(name, bits, factor):
    first, expected, *_ = optax_sweep.run(name, None)
    actual = optax_sweep.run(name, bits)[1]
    assert expected < 0.8 * first
    assert actual < factor * expected + 1e-4 * first
    # Where Optax gains little, a multiple of its loss is more than the first loss.
    assert first - actual > 0.9 * (first - expected)


QUIET = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:quantize stores none")
AT_4_BITS = ["adabelief", "adagrad", "ademamix", "galore", "sgd"]


@QUIET
@pytest.mark.grid
@pytest.mark.parametrize("name", optax_sweep.optimizers())
@pytest.mark.parametrize(("bits", "factor"), [(8, 1.1), (4, 2.5)])
def test_every_optax_optimizer_still_trains(name, bits, factor):
    check_training(name, bits, factor)


@QUIET
@pytest.mark.parametrize("name", AT_4_BITS)
def test_each_kind_of_state_trains_at_4_bits(name):
    check_training(name, 4, 2.5)


class Own(NamedTuple):
    pace: Any
    size: Any
    shadow: Any
    total: Any


def own_rule(params_in_pace=0.0):
    def init(params):
        return Own(*(optax.tree.zeros_like(params) for _ in range(4)))

    def update(grads, state, params):
        pace = jax.tree.map(lambda m, g, p: m + 0.1 * (g + params_in_pace * p - m), state.pace, grads, params)
        size = jax.tree.map(lambda v, g: v + 0.01 * (g * g - v), state.size, grads)
        steps = jax.tree.map(
            lambda m, v, g: jnp.where(m * g > 0, -0.01 * m / (jnp.sqrt(v) + 1e-8), 0), pace, size, grads
        )
        shadow = jax.tree.map(lambda s, p, u: 0.99 * s + 0.01 * (p + u), state.shadow, params, steps)
        return steps, Own(pace, size, shadow, optax.tree.add(state.total, grads))

    return optax.GradientTransformation(init, update)


def test_a_rule_with_its_own_names():
    params = oracle.normal()
    actual, state = oracle.train(lowbit.quantize(own_rule(), bits={"pace": 8, "size": 16}), params)
    assert oracle.bits_of(state, "matrix") == {"pace": 8, "size": 16, "shadow": 32, "total": 32}
    assert oracle.error(actual, oracle.train(own_rule(), params)[0], params) < 0.02
    assert "shadow: a copy of the weights: exact; total: role unclear: exact" in str(lowbit.summary(state))


@pytest.mark.parametrize(("share", "bits"), [(0.01, 8), (1.0, 32)])
def test_weight_decay_in_an_average_is_no_copy_of_the_weights(share, bits):
    assert oracle.bits_of(lowbit.quantize(own_rule(share)).init(oracle.normal()), "matrix")["pace"] == bits


def test_copies_of_the_weights_start_exact():
    params, plain = oracle.normal(), optax.contrib.schedule_free_adamw(0.1)
    chex.assert_trees_all_equal(lowbit.quantize(plain, bits=4).init(params).inner.z, params)


def test_a_start_other_than_zero_is_encoded():
    state = lowbit.adagrad(0.1, initial_accumulator_value=0.3, bits=4).init(oracle.normal())
    assert oracle.flat(lowbit.dequantize(state)) == pytest.approx(0.3, rel=0.01)


@pytest.mark.parametrize(
    ("tx", "moment"),
    [
        (lowbit.adam(0.1, b1=0.999, bits=4), "mu"),
        (lowbit.adam(0.1, b1=jnp.array(0.9), bits=4), "mu"),
        (lowbit.ademamix(0.1, bits=4), "m2"),
        (lowbit.ademamix(0.1, bits=2, t_beta3=100), "m2"),
        (optax.inject_hyperparams(lowbit.adam)(0.1, b1=optax.linear_schedule(0.9, 0.999, 9), bits=4), "mu"),
    ],
)
def test_an_average_that_is_or_may_become_slow_gets_8_bits(tx, moment):
    state = tx.init(oracle.normal())
    assert oracle.bits_of(state, "matrix")[moment] == 8
    assert oracle.bits_of(state, "matrix")["nu"] < 8
    assert "slow average" in str(lowbit.summary(state))
    chex.assert_trees_all_equal_structs(state, jax.eval_shape(tx.init, oracle.normal()))


@pytest.mark.parametrize(("static", "bits", "format"), [((), 8, "ratio8"), ((), 4, "ratio8"), (("b1",), 4, "ratio4")])
def test_a_decay_that_can_be_raised_gets_8_bits(static, bits, format):
    state = optax.inject_hyperparams(lowbit.adam, static)(0.1, bits=bits).init(oracle.normal())
    assert oracle.formats(state)["matrix", "mu"] == format
    assert ("static_args" in str(lowbit.summary(state))) == (bits == 4 and not static)
