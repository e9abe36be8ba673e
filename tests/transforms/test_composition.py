"""Under JAX's transformations and inside Optax's wrappers."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lowbit_optax as lowbit
from tests import oracle

WRAPPERS = {
    "chain": lambda m: optax.chain(optax.clip_by_global_norm(1.0), m.scale_by_adam(), optax.scale(-0.1)),
    "two of ours": lambda m: optax.chain(m.scale_by_rms(), m.trace(0.9), optax.scale(-0.1)),
    "masked": lambda m: optax.masked(m.adamw(0.1), {"matrix": True, "bias": False}),
    "all masked": lambda m: optax.masked(m.adamw(0.1), {"matrix": False, "bias": False}),
    "partition": lambda m: optax.partition({"a": m.adam(0.1), "b": m.sgd(0.1, 0.9)}, {"matrix": "a", "bias": "b"}),
    "MultiSteps": lambda m: optax.MultiSteps(m.adamw(0.1), 2),
    "inject_hyperparams": lambda m: optax.inject_hyperparams(m.adamw)(optax.linear_schedule(0.1, 0.01, 6)),
    "apply_if_finite": lambda m: optax.apply_if_finite(m.adamw(0.1), 3),
}


@pytest.mark.grid
@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("step", [lowbit.step, oracle.optax_step])
def test_inside_a_wrapper(name, step):
    params, tx = oracle.normal(), WRAPPERS[name](lowbit)
    actual, state = oracle.train(tx, params, 6, step)
    expected, plain = oracle.train(WRAPPERS[name](optax), params, 6, oracle.optax_step)
    assert oracle.error(actual, expected, params) < 0.02
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))
    chex.assert_trees_all_equal_shapes_and_dtypes(lowbit.dequantize(state), plain)


@pytest.mark.parametrize("name", ["MultiSteps", "apply_if_finite", "chain", "inject_hyperparams"])
def test_inside_a_wrapper_with_bfloat16_weights(name):
    params = oracle.normal(dtype=jnp.bfloat16)
    expected, _ = oracle.train(WRAPPERS[name](optax), oracle.normal(), 6)
    assert oracle.error(oracle.train(WRAPPERS[name](lowbit), params, 6)[0], expected, params) < 0.05


@pytest.mark.parametrize(
    "name", ["chain", "masked", "partition", "MultiSteps", "inject_hyperparams", "apply_if_finite"]
)
def test_around_a_wrapper(name):
    params = oracle.normal()
    actual, state = oracle.train(lowbit.quantize(WRAPPERS[name](optax)), params, 6)
    assert oracle.error(actual, oracle.train(WRAPPERS[name](optax), params, 6)[0], params) < 0.02
    assert oracle.bits_of(state, "matrix").items() >= {"mu": 8, "nu": 8}.items()


def test_a_skipped_step_leaves_the_state_untouched():
    params, tx = oracle.normal(), WRAPPERS["apply_if_finite"](lowbit)
    params, state = oracle.train(tx, params, 2)
    after, skipped = lowbit.step(tx, jax.tree.map(lambda x: x * jnp.nan, params), state, params)
    chex.assert_trees_all_equal((after, skipped.inner_state), (params, state.inner_state))


@pytest.mark.parametrize("static_args", [("b1",), ("b1", "bits", "min_size")])
def test_inject_hyperparams_leaves_the_options_alone(static_args):
    params = oracle.normal()
    tx = optax.inject_hyperparams(lowbit.adamw, static_args)(0.1, bits=lowbit.by_path({"matrix": 4}), min_size=0)
    state = jax.jit(tx.init)(params)
    assert oracle.bits_of(state, "matrix") == {"mu": 4, "nu": 4}
    state.hyperparams["learning_rate"] = jnp.zeros(())
    chex.assert_trees_all_equal(oracle.train(tx, params, 1, state=state)[0], params)


def test_inject_hyperparams_takes_no_type_for_a_schedule():
    tx = optax.inject_hyperparams(lowbit.anyprecision_adamw)(0.1, momentum_dtype=jnp.bfloat16)
    assert oracle.bits_of(oracle.train(tx, oracle.normal(), 1)[1], "matrix") == {"mu": 16, "nu": 16}


def test_with_jit_disabled():
    params, tx = oracle.normal(), lowbit.adamw(0.1)
    with jax.disable_jit():
        actual, _ = oracle.train(tx, params, 2)
    assert oracle.error(actual, oracle.train(tx, params, 2)[0], params) < 1e-4


def test_eager_inject_hyperparams_compiles_once(caplog):
    params, tx = oracle.normal(), WRAPPERS["inject_hyperparams"](lowbit)
    _, state = tx.update(params, tx.update(params, tx.init(params), params)[1], params)
    with jax.log_compiles():
        tx.update(params, state, params)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("bits", [8, 4])
def test_eager_jit_scan_and_vmap_agree(bits):
    params, tx = oracle.normal(), lowbit.adamw(0.1, bits=bits)
    grads = [oracle.gradient(params, number) for number in range(3)]
    expected = oracle.train(tx, params, 3)
    eager = params, tx.init(params)
    for gradient in grads:
        eager = oracle.optax_step(tx, gradient, eager[1], eager[0])
    chex.assert_trees_all_equal(eager, expected)

    def scanned(params, grads):
        return jax.lax.scan(
            lambda carry, g: (lowbit.step(tx, g, carry[1], carry[0]), None), (params, tx.init(params)), grads
        )[0]

    stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *grads)
    chex.assert_trees_all_equal(scanned(params, stacked), expected)
    chex.assert_trees_all_equal_shapes_and_dtypes(jax.eval_shape(scanned, params, stacked), expected)
    batched = jax.vmap(scanned, (0, None))(jax.tree.map(lambda x: jnp.stack([2 * x, x]), params), stacked)
    chex.assert_trees_all_equal(jax.tree.map(lambda x: x[1], batched), expected)


def test_vmap_over_hyperparameters():
    params = oracle.normal()

    def moved(rate):
        tx = lowbit.adam(rate)
        return lowbit.step(tx, params, tx.init(params), params)[0]["matrix"] - params["matrix"]

    np.testing.assert_allclose(np.abs(jax.vmap(moved)(jnp.array([0.1, 0.2]))).mean((1, 2)), [0.1, 0.2], rtol=1e-3)


def test_the_step_is_differentiable_in_the_rate():
    params = oracle.normal({"w": (32, 128)})

    def loss(rate, module):
        tx = module.adam(rate)
        return optax.tree.norm(lowbit.step(tx, params, tx.init(params), params)[0])

    assert jax.grad(loss)(0.1, lowbit) == pytest.approx(float(jax.grad(loss)(0.1, optax)), rel=1e-4)


def test_two_steps_in_one_fused_call():
    params, inner = oracle.normal(), lowbit.adam(0.1)

    def update(grads, state, params):
        first, state = inner.update(grads, state, params)
        second, state = inner.update(grads, state, params)
        return optax.tree.add(first, second), state

    twice = optax.GradientTransformation(inner.init, update)
    chex.assert_trees_all_close(
        oracle.train(twice, params), oracle.train(twice, params, step=oracle.optax_step), atol=1e-6
    )


def test_extra_arguments_are_passed_on():
    scaled = optax.GradientTransformationExtraArgs(
        lambda params: (),
        lambda updates, state, params=None, *, factor, **_: (optax.tree.scale(factor, updates), state),
    )
    params, tx = oracle.normal(), lowbit.quantize(optax.chain(optax.scale_by_adam(), scaled))
    moved, state = lowbit.step(tx, params, tx.init(params), params, factor=0.5, unused="text")
    assert np.abs(moved["matrix"] - params["matrix"]).mean() == pytest.approx(0.5, rel=1e-3)
    assert oracle.bits_of(state, "matrix") == {"mu": 8, "nu": 8}


def test_an_operation_that_kernels_lack_changes_nothing():
    params = oracle.normal()
    actual, _ = oracle.train(lowbit.scale_by_lion(mode="smooth"), params)
    assert oracle.error(actual, oracle.train(optax.scale_by_lion(mode="smooth"), params)[0], params) < 0.01


@pytest.mark.parametrize("dtype", ["int32", "complex64", "float64"])
def test_other_leaves_behave_as_under_optax(dtype):
    with jax.enable_x64(dtype == "float64"):
        odd = {"scalar": jnp.float32(2), "empty": jnp.zeros((0, 8192), "float32"), "odd": jnp.full((64, 128), 3, dtype)}
        params = odd | oracle.normal()
        grads = jax.tree.map(jnp.ones_like, params)
        results = []
        for tx in (lowbit.adamw(0.1), optax.adamw(0.1)):
            updates, state = tx.update(grads, tx.update(grads, tx.init(params), params)[1], params)
            results.append([{key: tree[key] for key in odd} for tree in (updates, *lowbit.dequantize(state)[0][1:])])
        chex.assert_trees_all_equal_shapes_and_dtypes(*results)
        chex.assert_trees_all_close(*results, rtol=1e-5)


def test_a_float64_gradient_does_not_change_the_states_types():
    with jax.enable_x64():
        params, tx = oracle.normal(), lowbit.adamw(0.1)
        _, state = tx.update(optax.tree.cast(params, "float64"), tx.init(params), params)
        chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))


@pytest.mark.parametrize(
    "params", [jnp.ones((64, 128)), [jnp.ones(5000), None], {}, {"a/b": {3: np.ones(5000, "f4")}}], ids=type
)
def test_any_tree(params):
    tx = lowbit.adam(0.5)
    moved, _ = lowbit.step(tx, params, tx.init(params), params)
    chex.assert_trees_all_close(moved, jax.tree.map(lambda x: x / 2, params), rtol=1e-4)


def test_the_state_can_be_donated():
    params, tx = oracle.normal(), lowbit.quantize(optax.contrib.schedule_free_adamw(0.1))
    expected, _ = oracle.train(tx, params, 1)
    step = jax.jit(lambda params, state, grads: lowbit.step(tx, grads, state, params), donate_argnums=(0, 1))
    chex.assert_trees_all_equal(step(params, tx.init(params), oracle.gradient(params, 0))[0], expected)


def test_optaxs_tree_tools():
    params, tx = oracle.normal(), lowbit.adamw(0.1, bits=4)
    _, state = oracle.train(tx, params, 2)
    assert optax.tree.get(state, "count") == 2
    specs = {"matrix": "by rows", "bias": "whole"}
    mapped = optax.tree.map_params(tx, lambda _, spec: spec, state, specs, transform_non_params=lambda _: "other")
    assert mapped.inner[0] == ("other", specs, specs) and mapped.scales == "other"


def test_importing_is_light():
    code = "import sys, lowbit_optax; print([m for m in ('torch', 'flax', 'triton') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_quantize_needs_some_state_that_is_not_quantized_yet():
    params = oracle.normal()
    with pytest.raises(TypeError, match="quantized already"):
        lowbit.quantize(optax.chain(optax.clip(1.0), lowbit.adam(0.1)), bits=4).init(params)
    actual, _ = oracle.train(lowbit.quantize(optax.chain(lowbit.adam(0.1), optax.ema(0.9))), params)
    assert oracle.error(actual, oracle.train(optax.chain(optax.adam(0.1), optax.ema(0.9)), params)[0], params) < 0.02


def test_step_names_the_order_of_its_arguments():
    tx, params = lowbit.adam(0.1), oracle.normal()
    with pytest.raises(TypeError, match="first argument is a dict"):
        lowbit.step(params, tx.init(params), params, tx)
