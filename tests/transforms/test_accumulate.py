"""`accumulate` against `optax.MultiSteps`, and Optax's wrappers around low-bit state."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lowbit_optax as lowbit
from tests import oracle

PARAMS = oracle.normal()
steps = pytest.mark.parametrize("step", [lowbit.step, oracle.optax_step], ids=["step", "update"])


def schedule(count):
    return jnp.where(count < 1, 2, 3)


@pytest.mark.grid
@steps
@pytest.mark.parametrize("every", [4, schedule], ids=["4", "schedule"])
@pytest.mark.parametrize(("bits", "bound"), [(32, 1e-5), (16, 1e-3), (8, 0.03)])
def test_follows_multi_steps(step, every, bits, bound):
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, 0.9))
    expected, theirs = oracle.train(optax.MultiSteps(inner, every), PARAMS, 9, oracle.optax_step)
    actual, ours = oracle.train(lowbit.accumulate(inner, every, bits=bits), PARAMS, 9, step)
    assert oracle.error(actual, expected, PARAMS) < bound
    assert oracle.error(lowbit.dequantize(ours).acc_grads, theirs.acc_grads) < bound
    assert (ours.mini_step, ours.gradient_step) == (theirs.mini_step, theirs.gradient_step)
    assert oracle.bits_of(ours.acc_grads, "matrix") == {"(root)": bits}


def test_one_kernel_reads_the_mean_and_the_moments(implementation):
    options = {"block_size": 64, "implementation": implementation}
    tx = lowbit.accumulate(lowbit.adam(0.1, **options), 2)
    expected, _ = oracle.train(optax.MultiSteps(optax.adam(0.1), 2), PARAMS, 4, oracle.optax_step)
    assert oracle.error(oracle.train(tx, PARAMS, 4)[0], expected, PARAMS) < 0.02


@steps
def test_the_optimizer_runs_only_when_it_emits(step):
    calls = []

    def note(updates, params):
        jax.debug.callback(lambda: calls.append(None))
        return updates

    oracle.train(lowbit.accumulate(optax.stateless(note), 3), PARAMS, 7, step)
    jax.effects_barrier()
    assert len(calls) == 2


@steps
def test_16_bit_weights_move_by_small_steps(step):
    params, tx = jnp.ones((64, 128), jnp.bfloat16), lowbit.accumulate(lowbit.adam(1e-4), 2)

    def advance(carry, _):
        return step(tx, jnp.ones_like(params), carry[1], carry[0]), None

    (moved, _), _ = jax.lax.scan(advance, (params, tx.init(params)), length=200)
    assert 1 - moved.astype(np.float32).mean() == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize(("bits", "bad"), [(8, np.inf), (16, np.nan)])
def test_a_mean_that_is_not_finite_is_skipped_and_forgotten(bits, bad):
    tx = lowbit.accumulate(optax.apply_if_finite(optax.sgd(1.0), 3), 2, bits=bits)
    advance, ones = jax.jit(lambda p, s, g: lowbit.step(tx, g, s, p)), jnp.ones((64, 128))
    params, state = 0 * ones, tx.init(ones)
    for gradient in (ones.at[3, 5].set(bad), ones, ones, 3 * ones):
        params, state = advance(params, state, gradient)
    assert state.inner_opt_state.total_notfinite == 1
    np.testing.assert_allclose(params, -2 * ones, rtol=0.02)


def test_it_takes_over_from_multi_steps_in_mid_mean():
    plain, tx = optax.MultiSteps(optax.adam(0.1), 4), lowbit.accumulate(lowbit.adam(0.1), 4)
    params, state = oracle.train(plain, PARAMS, 6, oracle.optax_step)
    with pytest.raises(TypeError, match="import_state"):
        lowbit.step(tx, params, state, params)
    expected, _ = oracle.train(plain, params, 2, oracle.optax_step, state, first=6)
    actual, _ = oracle.train(tx, params, 2, state=lowbit.import_state(tx, state, params), first=6)
    assert oracle.error(actual, expected, params) < 0.02


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"every": 0}, "at least 1"),
        ({"every": 2.5}, "whole number"),
        ({"every": 2, "bits": 4}, "bits must be one of"),
        ({"every": 2, "weight_rounding": "kahan"}, "inside it"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lowbit.accumulate(optax.sgd(0.1), **arguments)


def test_one_bad_element_of_a_large_gradient_is_found():
    tx, ones = optax.apply_if_finite(lowbit.sgd(1.0, 0.5), 2), jnp.ones((512, 512))
    advance = jax.jit(lambda gradient: lowbit.step(tx, gradient, tx.init(ones), ones)[0])
    np.testing.assert_array_equal([advance(ones), advance(ones.at[-1, -1].set(np.inf))], [0 * ones, ones])


WRAPPERS = {
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 2),
    "both": lambda tx: optax.apply_if_finite(lowbit.accumulate(tx, 2), 2),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_inside_the_kernel_gives_what_it_does_outside(name, implementation):
    """Under `step` the wrapper's choice of codes joins the kernel. Under `update` XLA makes it."""
    tx = WRAPPERS[name](lowbit.adam(0.1, bits=4, implementation=implementation))
    results = []
    for step in (lowbit.step, oracle.optax_step):
        params, state = oracle.train(tx, PARAMS, 2, step)
        bad = jax.tree.map(lambda x: x * (np.nan if name != "MultiSteps" else 1), params)
        _, after = jax.jit(step, static_argnums=0)(tx, bad, state, params)
        moments = [optax.tree.get(s, "ScaleByAdamState") for s in (after, state)]
        chex.assert_trees_all_equal(*moments)
        results.append(params)
    assert oracle.error(*results, PARAMS) < 1e-5


@steps
def test_eager_steps_stop_compiling(step, caplog):
    tx, params = lowbit.accumulate(lowbit.sgd(0.1, 0.9), 2, bits=8), jnp.ones((64, 128))
    carry = params, tx.init(params)
    for count in range(6):
        with jax.log_compiles(count >= 4):
            carry = step(tx, params, carry[1], carry[0])
    assert "Compiling" not in caplog.text
    np.testing.assert_allclose(carry[0], 1 - 0.1 * (1 + 1.9 + 2.71), atol=0.01)
