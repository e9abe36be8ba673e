"""16-bit weights keep learning."""

import functools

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
    params, state = oracle.train(tx, params)
    grads = oracle.normal(seed=1)  # in float32, so that the updates are too
    fused, apart = lowbit.step(tx, grads, state, params), oracle.optax_step(tx, grads, state, params)
    chex.assert_trees_all_equal(fused[1], apart[1])
    chex.assert_trees_all_close(fused[0], apart[0], rtol=2**-6 if mode == "stochastic" else 0)


@pytest.mark.parametrize("mode", MODES)
def test_a_weight_with_no_update_stays(mode):
    params = oracle.normal(dtype=jnp.bfloat16)
    chex.assert_trees_all_equal(run(lowbit.adam(0.1, weight_rounding=mode), params, optax.tree.zeros_like, 50), params)


def test_float32_weights_are_left_alone():
    params, tx = oracle.normal(), lowbit.round_weights("kahan")
    assert tx.init(params).residuals == {}
    chex.assert_trees_all_equal(tx.update(params, tx.init(params), params)[0], params)


@pytest.mark.long_running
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


RATE = 2e-5  # A sixth of the last place of a typical weight below.
START = 0.02 * oracle.normal((32, 128), dtype=jnp.bfloat16)
BOTH_BACK_ENDS = pytest.mark.parametrize("implementation", ["cpu", "xla"])


def plateau():
    return optax.contrib.reduce_on_plateau(factor=0.3, patience=20, min_scale=0.3)


def restarting(tx, every):
    """`tx`, with a new state after every few steps."""

    def update(grads, state, params):
        updates, inner = tx.update(grads, state[1], params)
        count = (state[0] + 1) % every
        return updates, (count, optax.tree.where(count == 0, tx.init(params), inner))

    return optax.GradientTransformation(lambda params: (jnp.int32(0), tx.init(params)), update)


def jitted(tx):
    return optax.GradientTransformationExtraArgs(tx.init, jax.jit(tx.update))


# Each takes an AdamW, and changes its updates.
CHANGING = {
    "scale 0.6": lambda tx: optax.chain(tx, optax.scale(0.6)),
    "scale 0.1": lambda tx: optax.chain(tx, optax.scale(0.1)),
    "named": lambda tx: optax.named_chain(("adamw", tx), ("scale", optax.scale(0.4))),
    "plateau": lambda tx: optax.chain(tx, plateau()),
    "clipped": lambda tx: optax.chain(optax.chain(optax.clip(1), tx), optax.clip(RATE / 2)),
    "averaged": lambda tx: optax.chain(tx, optax.ema(0.5)),
    "accumulated": lambda tx: optax.chain(optax.MultiSteps(tx, 2), optax.scale(0.5)),
    "flattened": lambda tx: optax.chain(optax.flatten(tx), optax.scale(0.5)),
    "lookahead": lambda tx: optax.lookahead(tx, 5, 0.5),
}


def update_and_apply(tx, grads, state, params, **extra):
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


def travel(tx, step=lowbit.step, dtype=jnp.bfloat16, lookahead=False, steps=600, seen_in=None):
    """How far each weight goes under a steady gradient, in units of the rate."""
    start, grads = {"w": START.astype(dtype)}, {"w": jnp.ones(START.shape, dtype)}
    params = optax.LookaheadParams.init_synced(start) if lookahead else start
    end = run(optax.with_extra_args_support(tx), params, lambda _: grads, steps, functools.partial(step, value=1.0))
    end = optax.tree.cast(end.slow if lookahead else end, seen_in)
    return (oracle.flat(start) - oracle.flat(end)) / (steps * RATE)


def assert_travels_as_in_float32(tx, plain, step=lowbit.step, mode="stochastic", **options):
    seen_in = None if mode == "stochastic" else jnp.bfloat16  # The rest of the way is in the residual.
    expected = travel(plain, update_and_apply, jnp.float32, seen_in=seen_in, **options)
    actual = travel(tx, step, **options)
    assert actual.mean() == pytest.approx(expected.mean(), rel=0.02)
    assert actual.std() < 0.13  # Rounding once at each step gives about 0.1.


@pytest.mark.grid
@BOTH_BACK_ENDS
@pytest.mark.parametrize("name", CHANGING)
@pytest.mark.parametrize("last", ["step", *MODES])
def test_step_and_round_weights_are_right_whatever_precedes_them(name, last, implementation):
    tx, plain = CHANGING[name](lowbit.adamw(RATE, implementation=implementation)), CHANGING[name](optax.adamw(RATE))
    if last == "step":
        assert_travels_as_in_float32(tx, plain, lookahead=name == "lookahead")
    else:
        tx = optax.chain(tx, lowbit.round_weights(last))
        assert_travels_as_in_float32(tx, plain, update_and_apply, last, lookahead=name == "lookahead")


@pytest.mark.parametrize("name", CHANGING)
def test_update_refuses_to_round_what_optax_would_change(name):
    tx, grads = optax.with_extra_args_support(CHANGING[name](lowbit.adamw(RATE))), {"w": START}
    params = optax.LookaheadParams.init_synced(grads) if name == "lookahead" else grads
    with pytest.raises(
        ValueError, match=r"weight '(w|\(root\))' would be rounded here and then changed.*round_weights"
    ):
        jax.eval_shape(lambda: tx.update(grads, tx.init(params), params, value=1.0))


@pytest.mark.parametrize(
    "later", [optax.identity(), optax.masked(optax.scale(2), {"w": False}), optax.freeze({"w": True})], ids=range(3)
)
def test_update_rounds_before_parts_that_pass_it_on_or_drop_it(later):
    tx, plain = (optax.chain(module.adamw(RATE), later) for module in (lowbit, optax))
    assert_travels_as_in_float32(tx, plain, update_and_apply)


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optax.MultiSteps(tx, 2)], ids=["alone", "in a cond"])
def test_step_rounds_schedule_frees_copy_of_the_weights(wrap):
    tx, plain = (wrap(optax.contrib.schedule_free(module.adamw(RATE), 1.0, b1=0.75)) for module in (lowbit, optax))
    assert_travels_as_in_float32(tx, plain)
    with pytest.raises(ValueError, match=r"round_weights. Use lowbit.step"):
        travel(optax.chain(tx, lowbit.round_weights()), update_and_apply)


@pytest.mark.grid
@BOTH_BACK_ENDS
@pytest.mark.parametrize("is_block", [True, False])
def test_step_rounds_for_quantize_and_the_building_blocks(is_block, implementation):
    block = optax.chain(lowbit.scale_by_adam(implementation=implementation), optax.scale(-RATE))
    whole = lowbit.quantize(optax.adam(RATE), implementation=implementation)
    assert_travels_as_in_float32(block if is_block else whole, optax.adam(RATE))


@pytest.mark.parametrize("wrap", [jitted, optax.flatten, lambda tx: optax.apply_if_finite(tx, 1)], ids=range(3))
def test_step_rounds_as_asked_through_a_wrapper(wrap):
    nearest = wrap(lowbit.adam(RATE, weight_rounding="nearest"))
    jax.eval_shape(lambda: lowbit.step(nearest, {"w": START}, nearest.init({"w": START}), {"w": START}, value=1.0))
    assert np.mean(travel(nearest) == 0) > 0.5  # even if a jit has seen these arguments before
    np.testing.assert_allclose(travel(wrap(lowbit.adam(RATE, weight_rounding="kahan"))), 1, atol=0.1)


def test_step_carries_the_residuals_of_lookaheads_fast_weights():
    tx, plain = (
        CHANGING["lookahead"](lowbit.adam(RATE, weight_rounding="kahan")),
        CHANGING["lookahead"](optax.adam(RATE)),
    )
    assert_travels_as_in_float32(tx, plain, lookahead=True)


def test_step_carries_the_residual_of_the_scaled_update():
    tx = optax.chain(lowbit.adam(RATE, weight_rounding="kahan"), optax.scale(0.6), lowbit.round_weights())
    np.testing.assert_allclose(travel(tx), 0.6, atol=0.1)


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
def test_an_update_scaled_by_hand_goes_between_optax_and_what_is_asked(implementation):
    scales = jnp.array([0.1, 0.4, 0.6, 0.8, 1.0, 2.0])[:, None, None]
    sizes = jnp.array([0.02, 0.2, 0.45, 0.7, 1.6])[:, None]  # in the last place of the weights, which is 1
    params = jnp.full((5, 2**16), 192, jnp.bfloat16)

    def moved(tx):
        updates, _ = tx.update(jnp.broadcast_to(-sizes, params.shape), tx.init(params), params)
        return ((params + scales * updates).astype(params.dtype).astype(jnp.float32) - 192).mean(-1)

    actual, plain = moved(lowbit.sgd(1.0, 0.5, implementation=implementation)), moved(optax.sgd(1.0))
    asked = (scales * sizes)[..., 0]
    assert np.all(actual <= 1.01 * np.maximum(plain, asked))
    assert np.all(actual >= 0.95 * np.minimum(plain, asked))
    np.testing.assert_allclose(actual[4], asked[4], rtol=0.01)


def test_an_update_scaled_by_hand_is_right_after_round_weights():
    adamw, last = lowbit.adamw(RATE), lowbit.round_weights()

    def update(grads, state, params):
        updates, first = adamw.update(grads, state[0], params)
        updates, second = last.update(optax.tree.scale(0.1, updates), state[1], params)
        return updates, (first, second)

    tx = optax.GradientTransformation(optax.chain(adamw, last).init, update)
    assert_travels_as_in_float32(tx, optax.adamw(0.1 * RATE), update_and_apply)


@pytest.mark.grid
@BOTH_BACK_ENDS
@pytest.mark.parametrize("step", [lowbit.step, oracle.optax_step])
def test_a_new_state_does_not_replay_the_noise(step, implementation):
    tx = restarting(lowbit.adam(2e-4, implementation=implementation), 10)
    start = jnp.full((32, 128), 1.5, jnp.bfloat16)

    def advance(carry, key):
        return step(tx, jax.random.uniform(key, start.shape, start.dtype, 1, 1.5), carry[1], carry[0]), None

    end = jax.lax.scan(advance, (start, tx.init(start)), jax.random.split(jax.random.key(0), 500))[0][0]
    distance = oracle.flat(start) - oracle.flat(end)
    assert distance.mean() == pytest.approx(0.1, rel=0.02)
    assert distance.min() > 0 and distance.std() < 0.04  # It is 0.17 if each state has the same noise.


@pytest.mark.parametrize("step", [lowbit.step, oracle.optax_step])
def test_replicas_that_average_within_the_chain_stay_equal(step):
    tx = optax.chain(optax.stateless(lambda grads, _: jax.lax.pmean(grads, "replica")), lowbit.adam(RATE))
    grads = oracle.normal((2, *START.shape), dtype=jnp.bfloat16)
    first, second = jax.vmap(lambda g: step(tx, g, tx.init(START), START)[0], axis_name="replica")(grads)
    np.testing.assert_array_equal(first, second)
    assert np.mean(first != START) > 0.2


def test_step_does_not_read_the_gradient_of_a_frozen_weight():
    tx = optax.partition({"train": lowbit.adam(RATE), "freeze": optax.set_to_zero()}, ["train", "freeze"])
    params = [START, START]
    lowered = jax.jit(functools.partial(lowbit.step, tx)).lower(params, tx.init(params), params)
    assert [sharding is not None for sharding in lowered.compile().input_shardings[0][0]] == [True, False]


@pytest.mark.grid
@BOTH_BACK_ENDS
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("step", [lowbit.step, oracle.optax_step])
def test_float16_overflows_to_infinity(mode, step, implementation):
    params = jnp.full((32, 128), 65000, jnp.float16).at[0].multiply(-1)
    tx = lowbit.adam(400.0, weight_rounding=mode, implementation=implementation)
    np.testing.assert_array_equal(run(tx, params, lambda x: -jnp.sign(x), 5, step), params * np.inf)


def test_round_weights_inside_quantize_is_refused():
    tx = lowbit.quantize(optax.chain(optax.adam(RATE), lowbit.round_weights("kahan")))
    with pytest.raises(ValueError, match=r"weight 'w'.*weight_rounding"):
        tx.init({"w": START})
