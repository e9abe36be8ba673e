"""16-bit weights keep learning."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lowbit_optax as lowbit
from tests import oracle

MODES = ["stochastic", "kahan", "residual8"]


def run(tx, params, grad, steps, step=lowbit.step):
    def advance(carry, _):
        return step(tx, grad(carry[0]), carry[1], carry[0]), None

    return jax.lax.scan(advance, (params, tx.init(params)), length=steps)[0][0]


def decayed(tx, dtype=jnp.bfloat16, step=lowbit.step, shape=(64, 128)):
    return oracle.flat(run(tx, jnp.ones(shape, dtype), jnp.zeros_like, 1000, step))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("step", [lowbit.step, oracle.optax_step])
def test_weight_decay_does_not_vanish(mode, dtype, step):
    weights = decayed(lowbit.adamw(1e-3, weight_decay=0.1, weight_rounding=mode), dtype, step)
    assert weights.mean() == pytest.approx(0.905, abs=0.002)
    assert mode == "stochastic" or weights.std() < 0.002


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("first", [optax.identity(), lowbit.scale_by_adam()], ids=["alone", "in a kernel"])
def test_round_weights_ends_a_chain(mode, first):
    tx = optax.chain(first, optax.add_decayed_weights(0.1), optax.scale(-1e-3), lowbit.round_weights(mode))
    assert decayed(tx).mean() == pytest.approx(0.905, abs=0.002)


def test_the_default_is_stochastic_and_nearest_is_optax():
    assert decayed(lowbit.adamw(1e-3, weight_decay=0.1, bits=32)).mean() == pytest.approx(0.905, abs=0.002)
    assert decayed(lowbit.adamw(1e-3, weight_decay=0.1), shape=(1000,)).mean() == pytest.approx(0.905, abs=0.002)
    assert np.all(decayed(lowbit.adamw(1e-3, weight_decay=0.1, weight_rounding="nearest")) == 1)


@pytest.mark.parametrize("mode", MODES)
def test_muons_weight_decay_does_not_vanish(mode):
    assert decayed(lowbit.muon(1e-3, weight_decay=0.1, weight_rounding=mode)).mean() == pytest.approx(0.905, abs=0.002)


def test_anyprecision_decays_through_the_compensation():
    tx = lowbit.anyprecision_adamw(1e-3, weight_decay=0.1, use_kahan_summation=True)
    np.testing.assert_allclose(decayed(tx), 0.905, atol=0.004)


def test_anyprecision_compensates_float32_weights_too():
    tx = lowbit.anyprecision_adamw(1e-3, weight_decay=1e-5, use_kahan_summation=True)
    np.testing.assert_allclose(1 - decayed(tx, jnp.float32), 1e-5, rtol=0.02)


@pytest.mark.parametrize("mode", MODES)
def test_step_is_update_then_apply(mode):
    params, tx = oracle.normal(dtype=jnp.bfloat16), lowbit.adamw(0.01, weight_rounding=mode)
    chex.assert_trees_all_equal(oracle.train(tx, params), oracle.train(tx, params, step=oracle.optax_step))


@pytest.mark.parametrize("mode", MODES)
def test_a_weight_with_no_update_stays(mode):
    params = oracle.normal(dtype=jnp.bfloat16)
    chex.assert_trees_all_equal(run(lowbit.adam(0.1, weight_rounding=mode), params, optax.tree.zeros_like, 50), params)


def test_float32_weights_are_left_alone():
    params, tx = oracle.normal(), lowbit.round_weights("kahan")
    assert tx.init(params).residuals == {}
    chex.assert_trees_all_equal(tx.update(params, tx.init(params), params)[0], params)


def test_a_pure_bfloat16_model_reaches_the_loss_of_float32():
    data = oracle.normal({"x": (1024, 64), "teacher": (64, 16), "noise": (1024, 16)}, seed=1)
    targets = jnp.tanh(data["x"] @ data["teacher"] / 8) + 0.2 * data["noise"]

    def loss(params):
        hidden = jnp.tanh(data["x"].astype(params["a"].dtype) @ params["a"] / 8)
        return jnp.mean(((hidden @ params["b"] / 8).astype(jnp.float32) - targets) ** 2)

    def final(tx, dtype):
        return loss(run(tx, oracle.normal({"a": (64, 64), "b": (64, 16)}, dtype=dtype), jax.grad(loss), 1500))

    expected = final(optax.adam(2e-3), jnp.float32)
    for mode in MODES:
        assert final(lowbit.adam(2e-3, weight_rounding=mode), jnp.bfloat16) < 1.1 * expected
    assert final(lowbit.adam(2e-3, weight_rounding="nearest"), jnp.bfloat16) > 1.5 * expected


def test_rounding_needs_the_weights_and_its_own_residuals():
    params, tx = oracle.normal(dtype=jnp.bfloat16), lowbit.adam(0.1)
    with pytest.raises(ValueError, match="'bias' needs it: pass params"):
        tx.update(params, tx.init(params))
    with pytest.raises(ValueError, match=r"residual for 'bias' is 'v1 mode=kahan"):
        tx.update(params, lowbit.adam(0.1, weight_rounding="kahan").init(params), params)
