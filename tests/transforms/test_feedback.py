"""`bits=2`, whose single steps are noisy, judged by how far the weights move in 100 steps."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest

import lowbit_optax as lowbit
from benchmarks.replay import relative_error, replay, size, summed
from tests import oracle
from tests.transforms.test_hard_gradients import by_block, noise, slope


def journeys(rule, gradients, **options):
    return summed(replay(lowbit.quantize(rule, bits=2, **options), gradients)), summed(replay(rule, gradients))


def assert_close(ours, exact, error, case=""):
    """Updates that are zero have an error of 1 and a slope of 0."""
    assert 0 < by_block(relative_error, ours, exact).max() < error, case
    assert 0.8 < size(ours, exact) < 1.25 and slope(ours, exact) > 0.5, case


LINEAR = {
    "adamw": (optax.adamw(1.0), "ratio2"),
    "nadam": (optax.nadam(1.0), "ratio2"),
    "amsgrad": (optax.amsgrad(1.0), "ratio2"),
    "sgd": (optax.sgd(1.0, 0.9), "signed2"),
    "nesterov": (optax.sgd(1.0, 0.95, nesterov=True), "signed2"),
    "rmsprop": (optax.rmsprop(1.0, momentum=0.9), "signed2"),
    "clipped, every other step": (
        optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1), optax.adam(1.0)), 2),
        "ratio2",
    ),
}


@pytest.mark.parametrize("name", LINEAR)
def test_the_sum_of_a_linear_rules_updates_survives(name):
    (rule, format), gradients = LINEAR[name], noise(500) + 0.2 * noise(1, seed=1)
    assert format in oracle.formats(jax.eval_shape(lowbit.quantize(rule, bits=2).init, gradients[0])).values()
    assert_close(*journeys(rule, gradients), error=0.35)


NONLINEAR = {
    "lamb": optax.lamb(1.0),
    "muon": optax.contrib.muon(1.0),
    "adabelief": optax.adabelief(1.0),
    "clipped update": optax.chain(optax.scale_by_adam(), optax.clip(1.0)),
    "two averages": optax.chain(optax.scale_by_adam(), optax.ema(0.5)),
}


@pytest.mark.parametrize("name", NONLINEAR)
def test_other_rules_keep_four_bits_and_say_why(name):
    state = jax.eval_shape(lowbit.quantize(NONLINEAR[name], bits=2).init, oracle.normal((32, 128)))
    (row,) = (row for row in lowbit.summary(state).rows if row.moment == "mu")
    assert row.format in ("ratio4", "signed4") and "linear" in row.reason


def test_a_real_update_that_is_not_linear_is_refused():
    def update(updates, state, params=None, *, limit=None, **_):
        updates, state = optax.trace(0.9).update(updates, state)
        return updates if limit is None else jnp.clip(updates, -limit, limit), state

    tx, x = lowbit.quantize(optax.GradientTransformationExtraArgs(optax.trace(0.9).init, update), bits=2), noise(1)[0]
    with pytest.raises(ValueError, match="not linear"):
        tx.update(x, tx.init(x), limit=1.0)


def test_every_back_end_feeds_back(implementation):
    ours, exact = journeys(optax.sgd(1.0, 0.5), noise(100, (4, 200)) + 1, min_size=0, implementation=implementation)
    assert 0 < relative_error(ours, exact) < 0.01


def test_a_decay_that_is_an_array_is_fed_back_alike():
    gradients = noise(200)

    def run(b1):
        tx, (state, params) = lowbit.adam(1.0, b1, bits=2), (lowbit.adam(1.0, bits=2).init(gradients[0]), gradients[0])
        return jax.lax.scan(lambda state, g: tx.update(g, state, params)[::-1], state, gradients[:3])[1]

    assert oracle.error(jax.jit(run)(0.9), run(0.9)) < 0.01


def test_the_derivative_is_the_plain_rules():
    x = jnp.asarray(noise(1)[0])
    ours, exact = (
        jax.grad(lambda g, tx=tx: tx.update(g, tx.init(x))[0].sum())(x)
        for tx in (lowbit.trace(0.9, bits=2), optax.trace(0.9))
    )
    np.testing.assert_allclose(ours, exact)


def outlier(gradients, factor):
    gradients[..., 0] *= factor
    return np.s_[..., 1:]


def spike(gradients, value):
    gradients[300, :, 0] = value
    return np.s_[4:, :, 1:]


def drop(gradients, factor):
    gradients[500:, :, 1:] /= factor
    return np.s_[-5:, :, 1:]


def rare(gradients, every):
    gradients[:, :, ::2] *= (np.arange(len(gradients)) % every == 0)[:, None, None]
    return np.s_[:, :, ::2]


def scaled(gradients, factor):
    gradients *= np.float32(factor)
    return ...


HARD = [(outlier, 1e3), (outlier, 1e6), (spike, 1e6), (spike, np.inf), (spike, np.nan), (drop, 100), (rare, 200)]
HARD += [(scaled, 1e-15), (scaled, 1e15)]


@pytest.mark.parametrize("rule", [optax.scale_by_adam(eps=1e-18), optax.trace(0.9)], ids=["adam", "trace"])
def test_hard_gradients(rule):
    """Each case takes four blocks of one parameter, so that they share a compilation."""
    gradients = noise(6000, (4 * len(HARD), 128))
    cases = [np.s_[:, 4 * i : 4 * i + 4] for i in range(len(HARD))]
    named = [change(gradients[rows], amount) for rows, (change, amount) in zip(cases, HARD)]
    ours, exact = journeys(rule, gradients)
    for rows, where, case in zip(cases, named, HARD):
        assert_close(ours[rows][where], exact[rows][where], 0.9, case)


@pytest.mark.parametrize("neighbours", ["noisy", "steady"])
@pytest.mark.parametrize("rule", [optax.scale_by_adam(), optax.trace(0.96)], ids=["adam", "trace"])
def test_idle_weights_come_to_rest_and_untouched_ones_stay_put(rule, neighbours):
    gradients = noise(400)
    if neighbours == "steady":
        gradients[..., 1::2] = 1
    gradients[100:, :, ::2] = gradients[100:, 0] = gradients[..., 4] = 0
    ours = replay(lowbit.quantize(rule, bits=2), gradients)
    assert not ours[-1][gradients[-1] == 0].any() and not ours[..., 4].any()
    assert 0.8 < slope(ours[..., ::2].sum(0), replay(rule, gradients)[..., ::2].sum(0)) < 1.25


@pytest.mark.parametrize("rule", [optax.scale_by_adam(), optax.trace(0.9)], ids=["adam", "trace"])
def test_a_constant_gradient_makes_nothing_grow(rule):
    ours, exact = journeys(rule, np.broadcast_to(np.exp(noise(1)), (3000, 32, 128)))
    assert_close(ours[-1:], exact[-1:], error=0.85)
