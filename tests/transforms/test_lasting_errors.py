"""Errors that no decay removes: those in a running maximum, and in moments that sit idle."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lowbit_optax as lowbit
from tests import oracle
from tests.transforms import rules

BACK_ENDS = pytest.mark.parametrize("backend", [None, "xla"])
NOISE = jnp.asarray(np.random.default_rng(0).normal(size=(1009, 128)), np.float32)
COLUMNS = np.random.default_rng(1).lognormal(0, 1.5, 128).astype(np.float32)


def regimes(step):
    """A row each of noise, a signal, a constant, rare gradients, spikes, columns that die, and extreme scales."""
    draws = jax.random.randint(jax.random.fold_in(jax.random.key(0), step), (2,), 0, len(NOISE))
    noise, columns = NOISE[draws[0]] * COLUMNS, jnp.arange(128)
    spiked = noise * jnp.where((step % 10_000 == 0) & (columns == 5), 1e6, 1)
    halved = noise * ((columns % 2 == 0) | (step < 100))
    rows = [noise, noise + 0.3 * COLUMNS, COLUMNS, noise * (draws[1] < 10), spiked, halved, noise * 1e-15, noise * 1e15]
    return jnp.stack(rows)


def sizes(tx, steps):
    """The summed size of each row's updates over the second half of a run."""

    def advance(step, carry):
        updates, state = tx.update(regimes(step), carry[0])
        return state, carry[1] + (step >= steps // 2) * jnp.abs(updates).sum(1)

    return jax.lax.fori_loop(0, steps, advance, (tx.init(regimes(0)), jnp.zeros(8)))[1]


@pytest.mark.grid
@BACK_ENDS
@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.05), (4, 0.15)])
def test_amsgrads_steps_keep_their_size(bits, tolerance, backend, request):
    steps = 100_000 if request.config.getoption("whole_grids") else 10_000
    tx = lowbit.amsgrad(1.0, bits=bits, min_size=0, implementation=backend)
    np.testing.assert_allclose(sizes(tx, steps) / sizes(optax.amsgrad(1.0), steps), 1, atol=tolerance)


def test_summary_says_why_a_maximum_is_wide():
    report = str(lowbit.summary(lowbit.amsgrad(1.0, bits=4).init(oracle.normal())))
    assert "mu ratio4, nu log16, nu_max bfloat16" in report
    assert "nu: it feeds a running maximum" in report and "nu_max: a running maximum" in report


def test_a_maximum_that_is_written_as_a_comparison():
    def step(g, p, t, m, v, top):
        _, m, v = rules.adam(g, p, t, m, v)
        top = jnp.where(v > top, v, top)
        return rules.normalized(m, top), m, v, top

    state = jax.eval_shape(lowbit.quantize(rules.by_leaf(step, ["m", "v", "top"])).init, rules.start())
    assert rules.formats(state) == {"m": "ratio8", "v": "log16", "top": "bfloat16"}


WRAPPERS = {
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 8),
    "conditionally_mask": lambda tx: optax.conditionally_mask(tx, lambda step: step % 8 == 0),
}


@pytest.mark.grid
@BACK_ENDS
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("options", [{"bits": 4}, {"bits": 8, "offload": True}, {"bits": "rank1"}], ids=str)
def test_idle_steps_add_no_error(wrapper, options, backend):
    wrap, adam = WRAPPERS[wrapper], optax.adam(rules.RATE)

    def moved(tx):
        return oracle.train(tx, oracle.normal(), 96)[0]

    inside = moved(lowbit.quantize(wrap(adam), implementation=backend, **options))
    outside = moved(wrap(lowbit.quantize(adam, implementation=backend, bits=options["bits"])))
    assert oracle.error(inside, outside, oracle.normal()) < 0.002
    assert oracle.error(inside, moved(wrap(adam)), oracle.normal()) < 0.3


def test_a_skipped_step_leaves_the_codes_untouched():
    tx = lowbit.quantize(optax.apply_if_finite(optax.sgd(0.1, 0.9), 3), bits=4)
    params, state = oracle.train(tx, oracle.normal(), 2)
    _, after = tx.update(optax.tree.scale(np.nan, params), state, params)
    chex.assert_trees_all_equal((after.inner.inner_state, after.scales), (state.inner.inner_state, state.scales))


@BACK_ENDS
def test_rows_that_a_rule_skips_keep_their_moments(backend):
    def lazy(g, p, t, m, v):
        touched = (g != 0).any(-1, keepdims=True)
        return [jnp.where(touched, new, old) for new, old in zip(rules.adam(g, p, t, m, v), (0, m, v))]

    tx, grads = lowbit.quantize(rules.by_leaf(lazy), implementation=backend), oracle.normal((32, 128))
    _, state = tx.update(grads, tx.init(grads), grads)
    later = jax.lax.fori_loop(0, 50, lambda _, state: tx.update(grads.at[16:].set(0), state, grads)[1], state)
    before, after = lowbit.dequantize(state)[1], lowbit.dequantize(later)[1]
    for name in "mv":
        np.testing.assert_array_equal(after[name][16:], before[name][16:])
    assert oracle.error(after["m"][:16], grads[:16]) < 0.1


@pytest.mark.grid
@BACK_ENDS
@pytest.mark.parametrize("bits", [8, 4])
def test_a_decay_that_is_raised_in_mid_run(bits, backend):
    drift = 0.3 * np.cos(np.arange(6000) / 1000)[:, None, None] * np.asarray(NOISE[:4])
    grads = (np.random.default_rng(2).normal(size=drift.shape) + drift).astype(np.float32)

    def last_updates(module, first, **options):
        tx = optax.inject_hyperparams(module.adam)(1.0, b1=first, **options)
        state = tx.init(grads[0])
        state.hyperparams["b1"] = jnp.float32(0.999)
        return jax.lax.scan(lambda state, g: tx.update(g, state)[::-1], state, grads)[1][-1000:]

    expected, options = last_updates(optax, 0.9), {"bits": bits, "min_size": 0, "implementation": backend}
    raised = oracle.error(last_updates(lowbit, 0.9, **options), expected)
    assert raised < 0.5
    if bits == 8:
        assert raised < 1.25 * oracle.error(last_updates(lowbit, 0.999, **options), expected)
