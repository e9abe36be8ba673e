"""`step_in_backward` gives what `value_and_grad` and `step` do."""

import chex
import jax
import jax.numpy as jnp
import optax
import optax.contrib
import pytest

import lowbit_optax as lowbit
from tests import oracle
from tests.backward import models
from tests.backward.compare import assert_same_steps, clipped, ordinary
from tests.backward.models import TOKENS, scan, through


def with_penalty(params, tokens):
    return models.scanned(params, tokens) + 1e-3 * optax.tree.norm(params, squared=True)


def in_groups(layers, x):
    return scan(layers, x, lambda x, group: (scan(group, x), None))


STACKS = {
    "checkpointed layers": models.scanned,
    "in a jit": jax.jit(models.scanned),
    "in a checkpoint": jax.checkpoint(through(scan)),
    "reversed and unrolled": through(lambda layers, x: scan(layers, x, reverse=True, unroll=2)),
    "with a penalty": with_penalty,
    "scaled outside": through(lambda layers, x: scan(optax.tree.scale(0.5, layers), x)),
}


def some_slow(names, *slow):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in slow)) for name in names]


@pytest.mark.parametrize("name", some_slow(STACKS, "checkpointed layers", "reversed and unrolled", "scaled outside"))
def test_a_scanned_model(name):
    assert_same_steps(STACKS[name], clipped(lowbit.adamw(0.01)), models.parameters())


@pytest.mark.parametrize("bits", some_slow([8, 4], 8))
def test_layers_along_the_second_axis(bits, implementation):
    tx = lowbit.adamw(0.01, bits=bits, implementation=implementation)
    assert_same_steps(models.along(1), tx, models.parameters(axis=1))


def test_layers_along_the_last_axis():
    params = models.parameters(axis=2)
    assert_same_steps(models.along(2), lowbit.adamw(0.01, bits="bfloat16"), params)
    assert_same_steps(models.along(2), lowbit.adamw(0.01), params, held=["'layers/up'", "blocks"])


@pytest.mark.slow
def test_scans_in_a_scan():
    params = models.parameters(depth=4)
    params["layers"] = jax.tree.map(lambda w: w.reshape(2, 2, *w.shape[1:]), params["layers"])
    assert_same_steps(through(in_groups), lowbit.adamw(0.01), params)


def test_two_scans():
    params = models.parameters()
    params["layers"] = [params["layers"], optax.tree.scale(0.5, params["layers"])]
    loss = through(lambda layers, x: scan(layers[1], scan(layers[0], x)))
    assert_same_steps(loss, clipped(lowbit.adamw(0.01)), params)


OPTIMIZERS = {
    "finite": optax.apply_if_finite(clipped(lowbit.adamw(0.01, bits=4)), 3),
    "multi_steps": optax.MultiSteps(clipped(lowbit.adamw(0.01)), 2).gradient_transformation(),
    "accumulate": lowbit.accumulate(clipped(lowbit.adamw(0.01)), 2, bits=8),
    "accumulate_inside": optax.apply_if_finite(lowbit.accumulate(clipped(lowbit.adamw(0.01)), 2), 3),
    "lamb": lowbit.lamb(0.01),
    "rank1": lowbit.adamw(0.01, bits="rank1"),
    "offloaded": optax.apply_if_finite(lowbit.adamw(0.01, offload=True), 3),
    "plain_optax": clipped(optax.adamw(optax.linear_schedule(0.01, 0, 10))),
    "frozen": optax.partition({"a": lowbit.lion(0.01), "b": optax.set_to_zero()}, {"embed": "b", "layers": "a"}),
    "takes_the_loss": optax.chain(lowbit.sgd(0.1, 0.9), optax.contrib.reduce_on_plateau()),
}


@pytest.mark.parametrize("name", some_slow(OPTIMIZERS, "finite", "multi_steps", "lamb", "plain_optax"))
def test_an_optimizer(name):
    assert_same_steps(models.scanned, OPTIMIZERS[name], models.parameters())


@pytest.mark.parametrize("name", some_slow(["finite", "accumulate", "lamb"], "accumulate", "lamb"))
def test_an_unrolled_model(name):
    assert_same_steps(models.unrolled, OPTIMIZERS[name], models.unrolled_parameters(depth=2))


@pytest.mark.parametrize("mode", ["stochastic", "kahan"])
def test_16_bit_weights_are_rounded_with_the_same_noise(mode):
    """The loss is linear, so that its bfloat16 gradients are the same to the bit however XLA fuses it."""

    def loss(params, tokens):
        return scan(params, jnp.float32(0), lambda total, w: (total + (w.astype(jnp.float32) * slopes).sum(), None))

    slopes = oracle.normal((32, 128))
    tx = clipped(lowbit.adamw(1e-3, weight_rounding=mode))
    assert_same_steps(loss, tx, oracle.normal((3, 32, 128), dtype=jnp.bfloat16), bound=0.05)


def indexed(layers, x):
    return models.loop([jax.tree.map(lambda w, i=i: w[i], layers) for i in range(models.DEPTH)], x)


@pytest.mark.parametrize(
    ("loss", "tx", "reason"),
    [
        (models.scanned, optax.flatten(lowbit.adamw(0.01)), "at once"),
        (through(lambda layers, x: scan(layers, scan(layers, x))), lowbit.adamw(0.01), "outside their scan"),
        (through(indexed), lowbit.adamw(0.01), "indexing"),
        (through(lambda w, x: jax.lax.cond(x.sum() < 1e9, scan, lambda w, x: x, w, x)), lowbit.adamw(0.01), "cond"),
    ],
    ids=["flatten", "used twice", "indexed", "in a cond"],
)
def test_what_cannot_be_moved_is_still_right_and_is_named(loss, tx, reason):
    assert_same_steps(loss, tx, models.parameters(), held=["'layers/up'", reason])


def test_a_step_that_is_not_finite_changes_nothing():
    tx, params = OPTIMIZERS["finite"], models.parameters()
    train_step = jax.jit(lowbit.step_in_backward(lambda p, scale: models.scanned(p, TOKENS) * scale, tx))
    params, state, _ = train_step(params, tx.init(params), 1.0)
    after, new, _ = train_step(params, state, jnp.inf)
    chex.assert_trees_all_equal((after, new.inner_state), (params, state.inner_state))
    assert new.total_notfinite == 1 and state.inner_state[1].dither_step == 1


def test_arguments_and_results_pass_through_and_effects_happen_once():
    calls = []

    def loss(params, tokens, *, mode):
        jax.debug.callback(lambda: calls.append(mode))
        return models.scanned(params, tokens), {"last": tokens[-1]}

    tx, params = clipped(lowbit.sgd(0.1)), models.parameters()
    train_step = jax.jit(lowbit.step_in_backward(loss, tx, has_aux=True), static_argnames="mode")
    _, _, (value, aux) = train_step(params, tx.init(params), TOKENS, mode="train")
    assert value == pytest.approx(float(models.scanned(params, TOKENS)), rel=1e-5)
    jax.effects_barrier()
    assert aux == {"last": 35} and calls == ["train"]


def test_it_runs_eagerly_and_under_vmap():
    tx, params = lowbit.sgd(0.1, 0.9), models.parameters()
    state, train_step = tx.init(params), lowbit.step_in_backward(models.scanned, tx)
    expected = jax.jit(ordinary(models.scanned, tx))(params, state, TOKENS)[0]
    assert oracle.error(train_step(params, state, TOKENS)[0], expected, params) < 1e-4
    both = jax.jit(jax.vmap(train_step, (None, None, 0)))(params, state, jnp.stack([TOKENS + 1, TOKENS]))[0]
    assert oracle.error(jax.tree.map(lambda x: x[1], both), expected, params) < 1e-4


def test_misuse_is_refused():
    tx, params = lowbit.sgd(0.1), jnp.ones(4)
    with pytest.raises(TypeError, match=r"takes \(loss, tx\)"):
        lowbit.step_in_backward(tx, jnp.sum)
    with pytest.raises(TypeError, match="must return a pair"):
        lowbit.step_in_backward(jnp.sum, tx, has_aux=True)(params, tx.init(params))
    with pytest.raises(TypeError, match="scalar"):
        lowbit.step_in_backward(jnp.sin, tx)(params, tx.init(params))
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda p: lowbit.step_in_backward(jnp.sum, tx)(p, tx.init(p))[0].sum())(params)
