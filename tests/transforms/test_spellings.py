"""A rule gets the formats that are safe for it, however it is spelled and wherever it keeps its state."""

import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest

import lowbit_optax as lowbit
from tests import oracle
from tests.transforms import rules
from tests.transforms.rules import RATE, ROTATION, adam, blend, by_leaf, normalized

BACK_ENDS = pytest.mark.parametrize("backend", [None, "xla"])


def with_variance(variance, root=jnp.sqrt):
    def step(g, p, t, m, v):
        m, v = blend(m, g, 0.9), variance(v, g)
        return -RATE * m / (root(v) + 1e-8), m, v

    return by_leaf(step)


def guarded(g, p, t, m, v):
    return jax.tree.map(jnp.nan_to_num, adam(jnp.nan_to_num(g), p, t, m, v))


def scanned(g, p, t, m, v):
    return jax.lax.scan(lambda _, row: (None, adam(row[0], p, t, *row[1:])), None, (g, m, v))[1]


def raveled(g, p, t, m, v):
    return [x.reshape(g.shape) for x in adam(g.ravel(), p, t, m.ravel(), v.ravel())]


def by_rows(g, p, t, m, v):
    touched = (g != 0).any(-1, keepdims=True)
    return [jnp.where(touched, new, old) for new, old in zip(adam(g, p, t, m, v), (0, m, v))]


def switched(g, p, t, m, v):
    return jax.lax.switch(t % 3, [lambda: adam(g, p, t, m, v), lambda: adam(2 * g, p, t, m, v), lambda: (0 * g, m, v)])


def belief(g, p, t, m, v):
    g = g + 0.01 * p
    m = blend(m, g, 0.9)
    v = blend(v, (g - m) ** 2, 0.99) + 1e-16
    return normalized(m, v), m, v


ADAMS = {
    "a float power": with_variance(lambda v, g: 0.99 * v + 0.01 * g**2.0, lambda v: v**0.5),
    "subtracted": with_variance(lambda v, g: v - 0.01 * (v - g * g)),
    "expanded": with_variance(lambda v, g: v + g * 0.01 * g - v / 100),
    "absolute": with_variance(lambda v, g: blend(v, jnp.abs(g) ** 2, 0.99)),
    "clipped": with_variance(lambda v, g: jnp.clip(blend(v, g * g, 0.99), 1e-30, 1e30)),
    "checkpointed": by_leaf(jax.checkpoint(adam)),
    "nan_to_num": by_leaf(guarded),
    "scan": by_leaf(scanned),
    "ravel": by_leaf(raveled),
    "touched rows": by_leaf(by_rows),
    "switch": by_leaf(switched),
    "belief with a penalty": by_leaf(belief),
    "p * 0": by_leaf(adam, zeros=lambda p: p * 0),
    "NumPy's zeros": by_leaf(adam, zeros=lambda p: np.zeros(p.shape, np.float32)),
    "lists": by_leaf(adam, layout="lists"),
    "records": by_leaf(adam, layout="records"),
    "flatten": optax.flatten(by_leaf(adam)),
}


@pytest.mark.parametrize("name", ADAMS)
def test_adam_is_paired_however_it_is_written(name):
    state = jax.eval_shape(lowbit.quantize(ADAMS[name], bits={"m": 4}).init, rules.start())
    assert rules.formats(state) == {"m": "ratio4", "v": "log8"}
    assert lowbit.summary(state).bits_per_weight == 12.5


@pytest.mark.grid
@BACK_ENDS
@pytest.mark.parametrize("name", ["nan_to_num", "scan", "p * 0", "lists", "records", "flatten"])
def test_each_spelling_follows_plain_optax(name, backend):
    actual, state = rules.fit(lowbit.quantize(ADAMS[name], implementation=backend))
    expected, plain = rules.fit(ADAMS[name])
    assert oracle.error(actual, expected, rules.start()) < 0.02
    chex.assert_trees_all_equal_shapes_and_dtypes(lowbit.dequantize(state), plain)


@BACK_ENDS
def test_galores_moments_are_quantized_and_its_projection_is_not(backend):
    plain = optax.chain(optax.contrib.galore(RATE, rank=8), optax.ema(0.5))
    tx = lowbit.quantize(plain, implementation=backend)
    actual, state = rules.fit(tx)
    assert rules.formats(state) == {"mu": "ratio8", "nu": "log8", "ema": "signed8"}
    assert lowbit.summary(state).weights == 2 * 32 * 128
    assert state.inner[0][0].projector["a"].dtype == np.float32
    assert oracle.error(actual, rules.fit(plain)[0], rules.start()) < 0.02
    again = lowbit.import_state(tx, lowbit.dequantize(state), actual)
    assert oracle.error(lowbit.dequantize(again), lowbit.dequantize(state)) < 0.01


@pytest.mark.parametrize("layout", ["lists", "records"])
def test_options_by_path_reach_any_layout(layout):
    state = lowbit.quantize(by_leaf(adam, layout=layout), full_precision="b").init(rules.start())
    assert (oracle.bits_of(state, "a"), oracle.bits_of(state, "b")) == ({"m": 8, "v": 8}, {"m": 32, "v": 32})


def test_a_flat_moment_is_exact_if_any_of_its_parameters_must_be():
    with pytest.warns(UserWarning, match="stores none"):
        state = lowbit.quantize(optax.flatten(optax.adam(RATE)), full_precision="b").init(rules.start())
    assert rules.formats(state) == {"mu": "float32", "nu": "float32"}
    assert "options differ" in str(lowbit.summary(state))


def test_summaries_along_an_axis_stay_exact():
    params = {"w": jax.ShapeDtypeStruct((4, 4096, 8192), np.float32)}
    assert jax.eval_shape(lowbit.quantize(optax.adafactor(RATE)).init, params).scales == {}


def rotated(g, p, t, m, v):
    m, v = blend(m, g, 0.9), blend(v, (g @ ROTATION) ** 2, 0.99)
    return normalized(m @ ROTATION, v) @ ROTATION.T, m, v


def late(gate):
    def step(g, p, t, m, v):
        m, v = blend(m, g, 0.9), gate(t, v, g * g)
        return jnp.where(t > 45, normalized(m, v), -0.03 * m), m, v

    return by_leaf(step)


def hasty(g, p, t, m, v):
    m, v = blend(m, g, 0.9), blend(v, g * g, 0.5)
    return normalized(m, v), m, v


def penalized(g, p, t, m, v):
    m, v = blend(m, g + 0.01 * p, 0.9), blend(v, g * g, 0.99)
    return normalized(m, v), m, v


UNPAIRED = {
    "another basis": by_leaf(rotated),
    "a late branch": late(lambda t, v, x: jnp.where(t > 30, blend(v, x, 0.9), v)),
    "a late factor": late(lambda t, v, x: blend(v, (t > 30) * x, 0.9)),
    "a decay that starts at 1": late(lambda t, v, x: blend(v, x, optax.linear_schedule(1.0, 0.9, 5, 30)(t))),
    "a statistic that restarts": late(lambda t, v, x: jnp.where(t == 20, 0, blend(v, x, 0.9))),
    "a statistic that forgets sooner": by_leaf(hasty),
    "a penalty in the average alone": by_leaf(penalized),
}


@pytest.mark.parametrize("name", UNPAIRED)
def test_an_average_is_not_divided_by_what_does_not_bound_it(name):
    state = jax.eval_shape(lowbit.quantize(UNPAIRED[name]).init, rules.start())
    assert rules.formats(state) == {"m": "signed8", "v": "log8"}


@BACK_ENDS
def test_momentum_is_kept_while_a_later_transformation_waits(backend):
    waiting = optax.conditionally_transform(optax.scale_by_rms(), lambda step: step >= 100)
    tx, ones = lowbit.quantize(optax.chain(optax.trace(0.9), waiting), implementation=backend), jnp.ones((32, 128))
    _, updates = jax.lax.scan(lambda state, _: tx.update(ones, state)[::-1], tx.init(ones), length=50)
    np.testing.assert_allclose(updates[-1], 10 * (1 - 0.9**50), rtol=0.01)


def test_adamax_beside_an_outlier():
    """Its denominator grows as the gradient does, and not as its square, so its root is no scale for the average."""
    grads = np.random.default_rng(0).normal(size=(100, 32, 128)).astype(np.float32) * np.float32([1e6] + [1] * 127)
    actual, expected = (
        jax.lax.scan(lambda state, g, tx=tx: tx.update(g, state)[::-1], tx.init(grads[0]), grads)[1][..., 1:]
        for tx in (lowbit.quantize(optax.adamax(1.0)), optax.adamax(1.0))
    )
    assert oracle.error(actual, expected) < 0.15


def soap(g, p, t, m, v, left, basis):
    left = blend(left, g @ g.T, 0.95)
    basis = jax.lax.cond(t % 10 == 1, lambda: jnp.linalg.eigh(left)[1], lambda: basis)
    m, v = blend(m, g, 0.95), blend(v, (basis.T @ g) ** 2, 0.95)
    return 3 * (1 - t / 300) * basis @ normalized(basis.T @ m, v), m, v, left, basis


@BACK_ENDS
def test_soap_converges_and_its_preconditioner_is_exact(backend):
    rng = np.random.default_rng(0)
    mix = (np.linalg.qr(rng.normal(size=(64, 64)))[0] / np.arange(1, 65)[:, None] ** 0.5).astype(np.float32)
    inputs, goal = rng.normal(size=(300, 64, 64)).astype(np.float32) @ mix, 0.1 * oracle.normal((64, 64))

    def run(tx):
        def advance(carry, x):
            return lowbit.step(tx, x.T @ (x @ (carry[0] - goal)) / 64, carry[1], carry[0]), None

        w, state = jax.lax.scan(advance, (0 * goal, tx.init(goal)), inputs)[0]
        return jnp.mean((mix @ (w - goal)) ** 2), state

    plain = by_leaf(soap, ["m", "v", "left", "basis"])
    loss, state = run(lowbit.quantize(plain, implementation=backend))
    assert rules.formats(state) == {"m": "signed8", "v": "log8", "left": "float32", "basis": "float32"}
    assert loss < 1e-6 * jnp.mean((mix @ goal) ** 2) + 2 * run(plain)[0] < 1e-4 * jnp.mean((mix @ goal) ** 2)


def holding_weights(keep):
    """Adam, whose weights are pulled toward what `keep` holds of them."""

    def step(g, p, t, m, v, x):
        update, m, v = adam(g, p, t, m, v)
        x = keep(x, p + update, p - 0.01 * g, t)
        return update + 0.1 * (x - p), m, v, x

    return by_leaf(step, "mvx")


COPIES = {
    "a mean": holding_weights(lambda x, new, plain, t: blend(x, new, 1 - 1 / t)),
    "a mean of plain steps": holding_weights(lambda x, new, plain, t: x + (plain - x) / t),
    "a warming average": holding_weights(lambda x, new, plain, t: blend(x, new, jnp.minimum(0.9, (t - 1) / t))),
    "a clipped mean": holding_weights(lambda x, new, plain, t: blend(x, jnp.clip(new, -9, 9), 1 - 1 / t)),
    "filled at first": holding_weights(lambda x, new, plain, t: jnp.where(t == 1, new, x * (1 - 1e-4 / t))),
}


@pytest.mark.parametrize("name", COPIES)
def test_what_comes_to_hold_the_weights_is_exact(name):
    state = jax.eval_shape(lowbit.quantize(COPIES[name]).init, rules.start())
    assert rules.formats(state) == {"m": "ratio8", "v": "log8", "x": "float32"}


@BACK_ENDS
def test_a_mean_of_the_weights_that_starts_at_zero(backend):
    actual, _ = rules.fit(lowbit.quantize(COPIES["a mean"], implementation=backend))
    assert oracle.error(actual, rules.fit(COPIES["a mean"])[0], rules.start()) < 0.02


def test_a_variance_that_is_clipped_at_zero_is_exact():
    def centered(g, p, t, m, v):
        _, m, v = adam(g, p, t, m, v)
        return normalized(g, jnp.maximum(v - m * m, 0)), m, v

    with pytest.warns(UserWarning, match="stores none"):
        assert rules.formats(lowbit.quantize(by_leaf(centered)).init(rules.start())) == {"m": "float32", "v": "float32"}


CURVATURE = np.random.default_rng(0).normal(0.5, 10, (32, 128)).astype(np.float32)


@BACK_ENDS
def test_state_that_only_an_optional_argument_feeds_is_exact(backend):
    def step(g, p, t, m, h, hessian=None):
        m, h = blend(m, g, 0.9), h if hessian is None else blend(h, hessian, 0.99)
        return -RATE * jnp.clip(m / jnp.maximum(h, 1e-12), -1, 1), m, h

    def moved(tx):
        def advance(state, noise):
            return tx.update(0.05 + 0.1 * noise[0], state, CURVATURE, hessian=0.5 + 10 * noise[1])[::-1]

        noises = np.random.default_rng(1).normal(size=(200, 2, 32, 128)).astype(np.float32)
        state, updates = jax.lax.scan(advance, tx.init(CURVATURE), noises)
        return float(updates[-1].mean()), state

    actual, state = moved(lowbit.quantize(by_leaf(step, "mh"), implementation=backend))
    assert rules.formats(state) == {"m": "signed8", "h": "float32"}
    assert actual == pytest.approx(moved(by_leaf(step, "mh"))[0], rel=0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, v, g, p: (m, v + CURVATURE * g), "v of 'a' is stored as log8.*may become negative"),
        (lambda m, v, g, p: (m + CURVATURE, v), "m of 'a' is stored as ratio8.*outgrow the root of '1/v'"),
        (lambda m, v, g, p: (m + p, v), "m of 'a'.*holds the weights"),
        (lambda m, v, g, p: (2 * m, v), "m of 'a'.*no average"),
        (lambda m, v, g, p: (1.1 * m, v), "m of 'a'.*decay is 0.99"),
    ],
)
def test_an_update_that_contradicts_the_plan_raises(change, message):
    def step(g, p, t, m, v, unusual=False):
        update, m, v = adam(g, p, t, m, v)
        m, v = change(m, v, g, p) if unusual else (m, v)
        return update + 0 * m, m, v

    tx, params = lowbit.quantize(by_leaf(step)), rules.start()
    state = jax.eval_shape(tx.init, params)
    jax.eval_shape(tx.update, params, state, params)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda state: tx.update(params, state, params, unusual=True), state)


@pytest.mark.parametrize("extra", [{"loss": 0.5}, {"loss": {"a": CURVATURE, "b": CURVATURE}}], ids=["scalar", "tree"])
@BACK_ENDS
@pytest.mark.grid
def test_an_argument_that_is_read_from_kwargs(extra, backend):
    inner = optax.adam(RATE)

    def update(grads, state, params, **kwargs):
        updates, state = inner.update(grads, state)
        if isinstance(extra["loss"], dict):
            return jax.tree.map(jnp.multiply, updates, kwargs["loss"]), state
        return optax.tree.scale(kwargs["loss"], updates), state

    plain = optax.GradientTransformationExtraArgs(inner.init, update)
    actual, state = rules.fit(lowbit.quantize(plain, implementation=backend), 10, **extra)
    assert lowbit.summary(state).bits_per_weight == 16.5
    assert oracle.error(actual, rules.fit(plain, 10, **extra)[0], rules.start()) < 0.02


def test_init_says_when_it_can_quantize_nothing_of_a_large_state():
    with pytest.warns(UserWarning, match="stores none.*step_sizes/a") as caught:
        lowbit.quantize(optax.rprop(RATE)).init(rules.start())
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for tx in (
            lowbit.sgd(RATE),
            lowbit.adam(RATE, min_size=10**6),
            lowbit.adam(RATE, full_precision="*"),
            lowbit.quantize(optax.rprop(RATE), bits=32),
        ):
            jax.eval_shape(tx.init, rules.start())
