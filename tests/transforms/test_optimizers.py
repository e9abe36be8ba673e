"""Every named optimizer against plain Optax."""

import functools
import inspect
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lowbit_optax as lowbit
from tests import oracle

ARGUMENTS = {
    "adam": {},
    "adamw": {"weight_decay": 0.1},
    "ademamix": {"weight_decay": 0.1},
    "amsgrad": {},
    "lion": {"weight_decay": 0.1},
    "sgd": {"momentum": 0.9},
    "rmsprop": {"momentum": 0.9},
    "adagrad": {},
    "lamb": {},
    "lars": {},
    "muon": {},
}
BLOCKS = {"scale_by_adam": {}, "scale_by_ademamix": {}, "scale_by_amsgrad": {}, "scale_by_lion": {}, "scale_by_rms": {}}
BLOCKS["trace"] = {"decay": 0.9}
# The error of the total move over 8 steps. Lion's is mostly signs that flip near zero.
ERRORS = {32: 1e-5, 8: 0.02, 4: 0.3}
LION_ERRORS = {32: 1e-5, 8: 0.08, 4: 0.3}


def plain(name):
    return getattr(optax, name, None) or getattr(optax.contrib, name)


def rate(scheduled):
    return optax.linear_schedule(0.1, 0.01, 8) if scheduled else 0.1


@functools.cache
def reference(name, scheduled):
    return oracle.train(plain(name)(rate(scheduled), **ARGUMENTS[name]), oracle.normal(), 8, oracle.optax_step)[0]


@pytest.mark.grid
@pytest.mark.parametrize("rule", list(itertools.product(ARGUMENTS, ERRORS)), ids=str)
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("backend", [None, "xla"])
def test_follows_optax(rule, offload, scheduled, backend):
    params, (name, bits) = oracle.normal(), rule
    tx = getattr(lowbit, name)(rate(scheduled), **ARGUMENTS[name], bits=bits, offload=offload, implementation=backend)
    actual, state = oracle.train(tx, params, 8)
    assert oracle.error(actual, reference(name, scheduled), params) < (LION_ERRORS if name == "lion" else ERRORS)[bits]
    widths = oracle.bits_of(state, "matrix")
    if name == "amsgrad":
        assert widths == {"mu": bits, "nu": max(bits, 16), "nu_max": max(bits, 16)}
    else:
        assert all(width in (bits, max(bits, 8)) for width in widths.values())
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))


@pytest.mark.parametrize("name", [*ARGUMENTS, *BLOCKS])
def test_32_bits_is_optax_to_the_last_bit(name):
    arguments = BLOCKS[name] if name in BLOCKS else {"learning_rate": 0.1, **ARGUMENTS[name]}
    ours = oracle.train(getattr(lowbit, name)(**arguments, bits=32), oracle.normal(), 3, oracle.optax_step)
    theirs = oracle.train(plain(name)(**arguments), oracle.normal(), 3, oracle.optax_step)
    chex.assert_trees_all_equal(lowbit.dequantize(ours), theirs)


@pytest.mark.parametrize("name", [*ARGUMENTS, *BLOCKS])
def test_has_optaxs_arguments_and_passes_each_on(name):
    ours, theirs = (inspect.signature(function).parameters for function in (getattr(lowbit, name), plain(name)))
    shared = theirs.keys() - {"mu_dtype", "accumulator_dtype"}
    assert {key: ours[key].default for key in shared} == {key: theirs[key].default for key in shared}
    before_dtype = itertools.takewhile(shared.__contains__, theirs)
    by_position = [key for key in before_dtype if theirs[key].kind != inspect.Parameter.KEYWORD_ONLY]
    assert [key for key in ours if ours[key].kind != inspect.Parameter.KEYWORD_ONLY] == by_position
    changed = {}
    for key in shared:
        default = theirs[key].default
        if isinstance(default, bool):
            changed[key] = not default
        elif isinstance(default, float) or default is inspect.Parameter.empty:
            changed[key] = 0.3 + len(key) / 100
    params = oracle.normal({"w": (8, 16)})
    actual, _ = oracle.train(getattr(lowbit, name)(**changed, bits=32), params, 3)
    chex.assert_trees_all_close(actual, oracle.train(plain(name)(**changed), params, 3)[0], rtol=1e-5)


@pytest.mark.parametrize(
    "option",
    [{"bits": 4}, {"full_precision": "matrix"}, {"min_size": 0}, {"block_size": 64}, {"weight_rounding": "nearest"}],
    ids=str,
)
def test_each_option_changes_the_result(option):
    params = oracle.normal(dtype=jnp.bfloat16)
    assert (
        oracle.error(oracle.train(lowbit.adam(0.1, **option), params)[0], oracle.train(lowbit.adam(0.1), params)[0]) > 0
    )


def test_a_positional_call_copied_from_optax_cannot_shift():
    with pytest.raises(TypeError):
        lowbit.adamw(1e-3, 0.9, 0.999, 1e-8, 0.0, None, 0.1)
    with pytest.raises(TypeError, match="Use bits"):
        lowbit.adamw(1e-3, mu_dtype=jnp.bfloat16)
    with pytest.raises(TypeError, match="bitz"):
        lowbit.adamw(1e-3, bitz=4)


@pytest.mark.parametrize("t_alpha", [None, 20])
@pytest.mark.parametrize("t_beta3", [None, 20])
def test_scheduled_ademamix_matches_bitsandbytes(t_alpha, t_beta3):
    torch, bitsandbytes = pytest.importorskip("torch"), pytest.importorskip("bitsandbytes")
    params = oracle.normal({"w": (32, 256)})
    weight = torch.nn.Parameter(torch.tensor(np.asarray(params["w"])))
    theirs = bitsandbytes.optim.AdEMAMix32bit([weight], 0.01, t_alpha=t_alpha, t_beta3=t_beta3, weight_decay=0.01)
    for number in range(40):
        weight.grad = torch.tensor(np.asarray(oracle.gradient(params, number)["w"]))
        theirs.step()
    tx = lowbit.ademamix(0.01, t_alpha=t_alpha, t_beta3=t_beta3, weight_decay=0.01, bits=32)
    np.testing.assert_allclose(oracle.train(tx, params, 40)[0]["w"], weight.detach(), atol=1e-4)


def test_anyprecision_in_float32_is_adamw():
    ours = lowbit.anyprecision_adamw(0.1, weight_decay=0.1, variance_dtype=jnp.float32)
    results = [
        oracle.train(tx, oracle.normal(), step=oracle.optax_step)[0]
        for tx in (ours, optax.adamw(0.1, weight_decay=0.1))
    ]
    chex.assert_trees_all_equal(*results)


def test_anyprecision_gives_each_part_its_type():
    tx = lowbit.anyprecision_adamw(
        0.1, momentum_dtype="float16", use_kahan_summation=True, compensation_buffer_dtype="float32"
    )
    _, state = oracle.train(tx, oracle.normal(dtype=jnp.bfloat16))
    assert oracle.bits_of(state, "matrix") == {"mu": 16, "nu": 16}
    assert oracle.formats(state)["matrix", "nu"] == "bfloat16"
    assert oracle.formats(state)["matrix", "residual"] == "float32"
    with pytest.raises(ValueError, match="no effect without"):
        lowbit.anyprecision_adamw(0.1, compensation_buffer_dtype="float32")
    with pytest.raises(ValueError, match="variance_dtype"):
        lowbit.anyprecision_adamw(0.1, variance_dtype=jnp.int8)


def test_a_bfloat16_variance_decays():
    def variance(tx):
        grads = jnp.ones((32, 128))
        scales = jnp.concatenate([jnp.ones(100), jnp.full(5000, 0.01)])
        state, _ = jax.lax.scan(
            lambda state, scale: (tx.update(grads * scale, state, grads)[1], None), tx.init(grads), scales
        )
        return lowbit.dequantize(state)[0].nu.mean()

    assert variance(lowbit.anyprecision_adamw(0.1)) == pytest.approx(float(variance(optax.adamw(0.1))), rel=0.03)


@pytest.mark.parametrize("shape", [(64, 128), (4, 24, 64)])
def test_factored_is_the_product_of_exact_means(shape):
    params = oracle.normal({"w": shape})
    exact = oracle.train(optax.adam(0.1), params)[1][0].nu["w"]
    rows, columns = exact.mean(-1, keepdims=True), exact.mean(-2, keepdims=True)
    _, state = oracle.train(lowbit.adam(0.1, bits="factored"), params)
    np.testing.assert_allclose(
        lowbit.dequantize(state)[0].nu["w"], rows * columns / rows.mean(-2, keepdims=True), rtol=1e-4
    )


def test_rank1_is_within_a_sixteenth_of_the_lesser_maximum():
    params = oracle.normal({"w": (64, 128)})
    exact = oracle.train(optax.adam(0.1), params, 1)[1][0].nu["w"]
    bound = np.minimum(exact.max(0, keepdims=True), exact.max(1, keepdims=True))
    stored = lowbit.dequantize(oracle.train(lowbit.adam(0.1, bits="rank1"), params, 1)[1])[0].nu["w"]
    assert np.all(np.abs(stored - exact) <= bound / 16 * 1.001) and np.all(stored > 0)


@pytest.mark.parametrize("bits", ["rank1", "factored"])
def test_one_inf_does_not_spread_along_the_axes(bits):
    tx, grads = lowbit.adam(0.1, bits=bits), jnp.ones((64, 128))
    _, state = tx.update(grads.at[2, 3].set(jnp.inf), tx.init(grads))
    assert np.isfinite(tx.update(grads, state)[0]).all()
