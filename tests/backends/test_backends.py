"""The one suite that every back end passes."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lowbit_optax as lowbit
from tests import oracle
from tests.backends.gpu import needs

AWKWARD = {"vector": (4097,), "ragged": (9, 457), "kernel": (3, 3, 48, 11), "small": (7,)}
LAST = 16  # elements, at the end of the last block
ONE = {"w": (16, 256)}


def one_step(make, implementation, params):
    """One step from a state that has a history. Returns the weights and the decoded state."""
    _, history = oracle.train(make(implementation=None), params, 3)
    params, state = oracle.train(make(implementation=implementation), params, 1, state=history, first=3)
    return params, state


def assert_agrees(make, implementation, params):
    """Rounding may tip a code or a 16-bit weight now and then, and nothing more."""
    if implementation == "xla":
        pytest.skip("XLA is the reference here")
    actual, state = one_step(make, implementation, params)
    # XLA compiles slowly on a CPU, so there it vouches for the CPU kernel and that for the rest.
    expected, reference = one_step(make, "xla" if implementation == "cpu" or needs.ON_GPU else "cpu", params)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, reference)
    for x, y, start in zip(*map(jax.tree.leaves, (actual, expected, params))):
        is_off = ~np.isclose(oracle.flat(x), oracle.flat(y), rtol=1e-5, atol=1e-6)
        assert is_off.mean() < 0.002
        assert is_off[-LAST:].sum() <= 1
        assert np.mean(oracle.flat(x) != oracle.flat(start)) > 0.5
    for x, y in zip(*map(jax.tree.leaves, map(lowbit.dequantize, (state, reference)))):
        assert np.mean(~np.isclose(oracle.flat(x), oracle.flat(y), rtol=2e-3, atol=1e-7)) < 0.05
        # The last block is too small a share for that bound to see. A tipped scale moves it by less than this.
        assert oracle.error(oracle.flat(x)[-LAST:], oracle.flat(y)[-LAST:]) < 0.25


@pytest.mark.parametrize("bits", [8, 4, {"mu": 4, "nu": 2}, 2], ids=str)
def test_awkward_shapes(implementation, bits):
    shapes = AWKWARD if bits == 4 else {"ragged": AWKWARD["ragged"]}
    assert_agrees(lambda **kw: lowbit.adamw(0.1, bits=bits, **kw), implementation, oracle.normal(shapes))


@pytest.mark.parametrize("bits", [16, "fp8", "bfloat16", "rank1", 32])
def test_formats(implementation, bits):
    assert_agrees(lambda **kw: lowbit.adamw(0.1, bits=bits, **kw), implementation, oracle.normal(ONE))


@pytest.mark.parametrize(
    ("dtype", "mode"), [("bfloat16", "stochastic"), ("float16", "kahan"), ("bfloat16", "residual8")]
)
def test_16_bit_weights(implementation, dtype, mode):
    params = oracle.normal(ONE, dtype=jnp.dtype(dtype))
    assert_agrees(lambda **kw: lowbit.adamw(0.01, weight_rounding=mode, **kw), implementation, params)


@pytest.mark.parametrize("name", ["lion", "lamb", "ademamix"])
def test_optimizers(implementation, name):
    assert_agrees(lambda **kw: getattr(lowbit, name)(0.1, **kw), implementation, oracle.normal(ONE))


def test_block_size(implementation):
    params = oracle.normal({"w": (16, 288)})
    assert_agrees(lambda **kw: lowbit.adam(0.1, bits=4, block_size=96, **kw), implementation, params)


def test_update_follows_optax(implementation):
    params = oracle.normal()
    expected, _ = oracle.train(optax.adamw(0.1), params, step=oracle.optax_step)
    actual, _ = oracle.train(lowbit.adamw(0.1, implementation=implementation), params, step=oracle.optax_step)
    assert 0 < oracle.error(actual, expected, params) < 0.015


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_bad_gradient_harms_one_element(implementation, bad):
    params = oracle.normal(ONE)
    tx = lowbit.adam(1.0, implementation=implementation)
    update, grads = jax.jit(tx.update), oracle.like(params, 1)
    updates, state = update({"w": grads["w"].at[3, 5].set(bad)}, tx.init(params))
    assert np.argwhere(~np.isfinite(updates["w"])).tolist() == [[3, 5]]
    updates, _ = update(grads, state)
    np.testing.assert_allclose(np.delete(np.abs(updates["w"][3]), 5), 1, atol=0.1)


@needs.gpu
def test_offloaded_state_steps_alike_on_a_gpu():
    def trained(**options):
        tx, params = lowbit.adamw(0.1, **options), oracle.normal(ONE)
        state, step = tx.init(params), jax.jit(lambda p, s, g: lowbit.step(tx, g, s, p), donate_argnums=(0, 1))
        for number in range(3):
            params, state = step(params, state, oracle.gradient(params, number))
        return params, {x.sharding.memory_kind for x in jax.tree.leaves(state) if x.ndim}

    (actual, kinds), (expected, _) = trained(offload=True), trained()
    assert kinds == {"pinned_host"}
    chex.assert_trees_all_equal(actual, expected)
