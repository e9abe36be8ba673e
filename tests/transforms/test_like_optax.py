"""What works with plain Optax works here: Python values, derivatives, threads and sweeps."""

import concurrent.futures
import functools
import re
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lowbit_optax as lowbit
from tests import oracle

PARAMS = oracle.normal({"w": (32, 128)})
ONES = optax.tree.ones_like(PARAMS)
BOTH_BACK_ENDS = pytest.mark.parametrize("implementation", ["cpu", "xla"])
STEPS = pytest.mark.parametrize("step", [lowbit.step, oracle.optax_step])


def distance(step, tx, state):
    return float(jnp.mean(PARAMS["w"] - step(tx, ONES, state, PARAMS)[0]["w"]))


def under_a_new_jit(step, tx, *args):
    return jax.jit(lambda *args: step(tx, *args))(*args)


@pytest.mark.grid
@BOTH_BACK_ENDS
@STEPS
@pytest.mark.parametrize("is_eager", [True, False])
@pytest.mark.parametrize("holder", [dict, np.array])
def test_a_schedule_reads_python_values_anew(step, is_eager, holder, implementation):
    setting = {(): 0.0} if holder is dict else np.array(0, np.float32)
    tx = lowbit.adam(lambda _: setting[()] if holder is dict else setting, implementation=implementation)
    for rate in (0.1, 0.01, 0):
        setting[()] = rate
        moved = distance(step if is_eager else functools.partial(under_a_new_jit, step), tx, tx.init(PARAMS))
        assert moved == pytest.approx(rate, rel=1e-3)


def test_a_mask_that_is_edited_is_read_anew():
    mask = {"w": False}
    tx = lowbit.adamw(0.1, weight_decay=1.0, mask=mask)
    for mask["w"] in (False, True):
        updates, _ = tx.update(ONES, tx.init(ONES), ONES)
        np.testing.assert_allclose(updates["w"], -0.2 if mask["w"] else -0.1, rtol=1e-3)


def test_a_line_search_reads_its_batch_anew():
    batch = {}

    def loss(params):
        return jnp.sum((params["w"] - batch["target"]) ** 2)

    plain = optax.chain(optax.sgd(1.0, 0.5), optax.scale_by_backtracking_linesearch(20))
    tx = lowbit.quantize(plain)
    for batch["target"] in (2.0, -3.0):
        value, grads = jax.value_and_grad(loss)(ONES)
        extra = {"value": value, "grad": grads, "value_fn": loss}
        chex.assert_trees_all_close(*(t.update(grads, t.init(ONES), ONES, **extra)[0] for t in (tx, plain)), rtol=1e-5)


EAGER = {
    "a changing rate": lambda setting: lowbit.adam(lambda _: setting["rate"]),
    "a cond": lambda _: optax.MultiSteps(lowbit.adam(lambda count: 0.1 / (1 + count)), 2),
    "a custom derivative": lambda _: lowbit.adam(lambda count: jax.nn.relu(9.0 - count)),
}


@pytest.mark.parametrize("name", EAGER)
def test_eager_steps_compile_once(name, caplog):
    setting = {"rate": 0.3}
    tx = EAGER[name](setting)
    params, state = lowbit.step(tx, ONES, tx.init(PARAMS), PARAMS)
    setting["rate"] = 0.2
    with jax.log_compiles():
        lowbit.step(tx, ONES, state, params)
    assert "Compiling" not in caplog.text


def test_eager_steps_of_optaxs_own_parts_are_traced_once(monkeypatch):
    schedule = optax.warmup_cosine_decay_schedule(0, 0.1, 5, 50)
    tx = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1), lowbit.adamw(schedule, mask={"w": True})), 2)
    params, state = lowbit.step(tx, ONES, tx.init(PARAMS), PARAMS)
    monkeypatch.delattr(optax, "apply_updates")
    lowbit.step(tx, ONES, state, params)


def stopped(module, **options):
    def update(grads, state, params=None):
        scaled, state = optax.scale_by_rms().update(grads, state)
        return jax.tree.map(lambda g, s: g * jax.lax.stop_gradient(s / g), grads, scaled), state

    rule = optax.GradientTransformation(optax.scale_by_rms().init, update)
    return lowbit.quantize(rule, **options) if module is lowbit else rule


def untaken(module, **options):
    root = optax.stateless_with_tree_map(lambda x, _: jnp.sqrt(x))
    return optax.chain(module.trace(0.9, **options), optax.conditionally_transform(root, lambda step: step > 0))


@BOTH_BACK_ENDS
@pytest.mark.parametrize("make", [stopped, untaken])
def test_grad_is_optaxs(make, implementation):
    def loss(scale, tx):
        moved, _ = lowbit.step(tx, optax.tree.scale(scale, PARAMS), tx.init(PARAMS), PARAMS)
        return jnp.mean(moved["w"] * PARAMS["w"])

    actual, expected = (
        jax.jit(jax.grad(functools.partial(loss, tx=tx)))(1.0)
        for tx in (make(lowbit, implementation=implementation), make(optax))
    )
    assert actual == pytest.approx(float(expected), rel=1e-4) and expected > 0.5


@pytest.mark.grid
@STEPS
@pytest.mark.parametrize("mode", ["stochastic", "kahan", "residual8"])
def test_derivatives_pass_through_rounding_and_zero_moments(step, mode):
    params, grads = jnp.ones((32, 128), jnp.bfloat16), jnp.ones((32, 128)).at[:8].set(0)

    def moved(rate):
        tx = lowbit.adam(rate, weight_rounding=mode)
        return step(tx, grads, tx.init(params), params)[0].astype(jnp.float32)

    np.testing.assert_allclose(jax.jit(jax.jacfwd(moved))(1e-3), -grads, atol=1e-4)


def test_threads_take_their_first_step_at_once():
    together = threading.Barrier(4)

    def first_step(_):
        tx = lowbit.adam(0.1, block_size=40)  # a kernel that no other test has compiled
        traced = jax.jit(functools.partial(lowbit.step, tx)).trace(ONES, tx.init(ONES), ONES)
        together.wait(60)
        return traced.lower().compile()(ONES, tx.init(ONES), ONES)[0]["w"]

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        np.testing.assert_allclose(list(threads.map(first_step, range(4))), 0.9, rtol=1e-5)


def lowered(tx, params):
    return jax.jit(functools.partial(lowbit.step, tx)).lower(params, jax.eval_shape(tx.init, params), params).as_text()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_sweep_has_one_kernel(dtype):
    params, kernels = optax.tree.cast(PARAMS, dtype), set()
    # The first rate happens to equal 1 - b2.
    for rate, b1, eps, decay in [(1e-3, 0.9, 1e-8, 0.1), (2e-3, 0.9, 1e-8, 0.1), (0.5, 0.8, 1e-6, 1e-4)]:
        kernels.update(
            re.findall(r"@lowbit_optax_\w+", lowered(lowbit.adamw(rate, b1, eps=eps, weight_decay=decay), params))
        )
    assert len(kernels) == 1


def test_leaves_that_share_a_launch_share_its_hyperparameters():
    def operands(leaves):
        (call,) = re.findall(r"@lowbit_optax_\w+\((.*?)\)", lowered(lowbit.adamw(1e-3), [PARAMS] * leaves))
        return call.count("%")

    assert operands(3) - operands(2) == 10  # two codes, two scales, gradient, weight, step, salt and two corrections


@BOTH_BACK_ENDS
def test_leaves_with_different_rates_keep_their_own(implementation):
    rates = [0.1, 0.2, 0.1, 0.3]
    scale = optax.stateless(lambda updates, _: [-rate * update for rate, update in zip(rates, updates)])
    tx, params = optax.chain(lowbit.scale_by_adam(implementation=implementation), scale), [ONES["w"]] * 4
    moved, _ = lowbit.step(tx, params, tx.init(params), params)
    np.testing.assert_allclose(1 - np.mean(moved, (1, 2)), rates, rtol=1e-3)


@pytest.mark.parametrize("make", [lowbit.adamw, optax.inject_hyperparams(lowbit.adamw)], ids=["plain", "injected"])
def test_optaxs_default_type_is_accepted(make):
    tx = make(0.1, weight_decay=0, mu_dtype=None)
    assert distance(lowbit.step, tx, tx.init(PARAMS)) == pytest.approx(0.1, rel=1e-3)
    with pytest.raises(TypeError, match="has no mu_dtype"):
        make(0.1, mu_dtype=jnp.bfloat16).init(PARAMS)
