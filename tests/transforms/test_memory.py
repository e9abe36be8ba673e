"""What the compiled step needs, read from the compiler. Nothing of this size is allocated."""

import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import lowbit_optax as lowbit
from tests import oracle

ELEMENTWISE = {
    "adamw": lambda **kw: lowbit.adamw(1e-3, **kw),
    "ademamix": lambda **kw: lowbit.ademamix(1e-3, t_alpha=10, t_beta3=10, **kw),
    "amsgrad": lambda **kw: lowbit.amsgrad(1e-3, **kw),
    "lion": lambda **kw: lowbit.lion(1e-3, **kw),
    "sgd": lambda **kw: lowbit.sgd(optax.cosine_decay_schedule(1e-3, 10), 0.9, True, **kw),
    "rmsprop": lambda **kw: lowbit.rmsprop(1e-3, momentum=0.9, **kw),
    "adagrad": lambda **kw: lowbit.adagrad(1e-3, **kw),
    "chain": lambda **kw: optax.chain(lowbit.scale_by_adam(**kw), optax.scale(-1e-3), lowbit.round_weights()),
}
REDUCING = {
    "lamb": lowbit.lamb(1e-3),
    "lars": lowbit.lars(1e-3),
    "clipped": optax.chain(optax.clip_by_global_norm(1), lowbit.adam(1e-3)),
    "rank1": lowbit.adamw(1e-3, bits="rank1"),
    "factored": lowbit.adamw(1e-3, bits="factored"),
}


def compiled_step(tx, shape=(4096, 4096), dtype="float32"):
    params = {"w": jax.ShapeDtypeStruct(shape, dtype)}
    step = jax.jit(lambda params, state, grads: lowbit.step(tx, grads, state, params), donate_argnums=(0, 1))
    return step.lower(params, jax.eval_shape(tx.init, params), params).compile()


def temporaries(tx, shape=(4096, 4096), dtype="float32"):
    return compiled_step(tx, shape, dtype).memory_analysis().temp_size_in_bytes / (shape[0] * shape[1])


@pytest.mark.parametrize("name", ELEMENTWISE)
@pytest.mark.parametrize(("bits", "dtype"), [(8, "float32"), (4, "bfloat16")])
def test_an_elementwise_step_is_one_kernel_in_place(name, bits, dtype):
    compiled = compiled_step(ELEMENTWISE[name](bits=bits), (1024, 50257), dtype)
    assert compiled.as_text().count('custom_call_target="lowbit_optax') == 1
    assert compiled.memory_analysis().temp_size_in_bytes < 0.1 * 1024 * 50257


@pytest.mark.parametrize("bits", [2, 16, "fp8", "bfloat16"])
@pytest.mark.parametrize("mode", ["kahan", "residual8"])
def test_every_format_and_rounding_works_in_place(bits, mode):
    assert temporaries(lowbit.adamw(1e-3, bits=bits, weight_rounding=mode), dtype="bfloat16") < 0.1


def deep_loss(params, x, layer=lambda x, weight: jnp.tanh(x @ weight)):
    for weight in params:
        x = layer(x, weight)
    return x.sum()


LOSSES = {
    "plain": deep_loss,
    "jitted": jax.jit(deep_loss),
    "checkpointed": functools.partial(deep_loss, layer=jax.checkpoint(lambda x, weight: jnp.tanh(x @ weight))),
    "transposed": functools.partial(deep_loss, layer=lambda x, weight: x + jax.nn.relu(x @ weight.T)),
    "branched": lambda params, x: deep_loss(
        zip(params[::2], params[1::2]), x, lambda x, pair: (x @ pair[0]) * jnp.tanh(x @ pair[1])
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_beside_a_backward_pass_no_weight_is_copied(name):
    tx, params = lowbit.adamw(1e-3), [jax.ShapeDtypeStruct((1024, 1024), jnp.float32)] * 8
    step = jax.jit(lambda p, s, x: lowbit.step(tx, jax.grad(LOSSES[name])(p, x), s, p), donate_argnums=(0, 1))
    text = step.lower(params, jax.eval_shape(tx.init, params), jnp.ones((4, 1024))).compile().as_text()
    assert len(re.findall(r"f32\[1024,1024\]\S*\) custom-call", text)) == len(params)
    assert not re.findall(r"f32\[1024,1024\]\S* copy\(%?p", text)


ONE_MORE = pytest.mark.xfail(
    jax.__version_info__ >= (0, 12), reason="On jax 0.12 Optax holds one leaf, and step still three.", strict=True
)


@pytest.mark.parametrize(
    "clip", [pytest.param(optax.identity(), marks=ONE_MORE), optax.clip_by_global_norm(1.0)], ids=["plain", "clipped"]
)
def test_beside_a_backward_pass_only_one_leafs_updates_are_added_to_what_optax_needs(clip):
    params = [jax.ShapeDtypeStruct((1024, 1024), jnp.float32)] * 8

    def needs(tx):
        step = jax.jit(lambda p, s, x: lowbit.step(tx, jax.grad(deep_loss)(p, x), s, p), donate_argnums=(0, 1))
        compiled = step.lower(params, jax.eval_shape(tx.init, params), jnp.ones((4, 1024))).compile()
        return compiled.memory_analysis().temp_size_in_bytes / 2**23

    assert needs(optax.chain(clip, lowbit.adamw(1e-3))) <= needs(optax.chain(clip, optax.adamw(1e-3))) + 4 / len(params)


def test_update_holds_three_leaves_updates_at_once():
    tx, params = lowbit.adamw(1e-3), [jax.ShapeDtypeStruct((1024, 1024), jnp.float32)] * 16
    step = jax.jit(lambda p, s, g: oracle.optax_step(tx, g, s, p), donate_argnums=(0, 1))
    compiled = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3.1 * 4 * 1024 * 1024


def test_muon_rounds_16_bit_weights_in_its_kernel():
    text = compiled_step(lowbit.muon(1e-3), (256, 512), "bfloat16").as_text()
    assert "u32[256,512]" not in text
    assert any(
        "bf16[256,512]" in line.partition("custom-call(")[0] for line in text.splitlines() if "lowbit_optax_" in line
    )


def test_more_than_2_to_the_32_elements():
    assert temporaries(lowbit.adamw(1e-3), (2**17, 2**16)) < 0.1


@pytest.mark.parametrize("name", REDUCING)
def test_reductions_need_no_whole_array(name):
    assert temporaries(REDUCING[name]) < 0.2


@pytest.mark.parametrize("bits", ["rank1", "factored"])
@pytest.mark.parametrize("shape", [(32, 1024, 512), (512, 8, 64, 64)], ids=str)
def test_a_stack_holds_no_float32_moment(bits, shape):
    memory = compiled_step(lowbit.adamw(1e-3, bits=bits), shape).memory_analysis()
    assert memory.temp_size_in_bytes < 1.0 * 2**24  # One byte for each weight.


def clipped(tx):
    return optax.chain(optax.clip_by_global_norm(1), tx)


WRAPPED = {
    "apply_if_finite": optax.apply_if_finite(clipped(lowbit.adam(1e-3)), 2),
    "MultiSteps": optax.MultiSteps(clipped(lowbit.adam(1e-3)), 2),
    "apply_if_finite inside": lowbit.quantize(optax.apply_if_finite(clipped(optax.adam(1e-3)), 2)),
    "MultiSteps inside": lowbit.quantize(optax.MultiSteps(clipped(optax.adam(1e-3)), 2)),
    "accumulate": lowbit.accumulate(clipped(lowbit.adam(1e-3, block_size=64)), 2),
    "around accumulate": optax.apply_if_finite(lowbit.accumulate(clipped(lowbit.adam(1e-3)), 2), 2),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_wrappers_hold_no_second_copy(name):
    assert temporaries(WRAPPED[name], dtype="bfloat16") < 0.2


def test_muon_needs_no_more_than_under_optax():
    assert temporaries(lowbit.muon(1e-3)) <= temporaries(optax.contrib.muon(1e-3)) + 1e-3


@pytest.mark.parametrize(
    ("bits", "limit"), [(8, 16.5), (4, 8.5), ({"mu": 4, "nu": 2}, 6.5), (2, 4.5), (16, 32.5), (32, 64)], ids=str
)
@pytest.mark.parametrize("shape", [(768, 2304), (50257, 768), (3, 3, 64, 64), (4096, 32)])
def test_state_size(bits, limit, shape):
    params = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    state = jax.eval_shape(lowbit.adamw(1e-3, bits=bits).init, params)
    assert 8 * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state) if x.ndim) / params.size == limit
    assert lowbit.summary(state).bits_per_weight == limit


@pytest.mark.parametrize("shape", [(4097,), (50257, 3), (65, 200), (64, 3, 3, 9)])
def test_four_bits_take_half_a_byte_in_any_shape(shape):
    params = jax.ShapeDtypeStruct(shape, jnp.float32)
    codes = jax.eval_shape(lowbit.adam(1e-3, bits=4).init, params).inner[0].nu
    assert codes.dtype == jnp.uint8 and codes.ndim == len(shape)
    assert codes.size <= params.size * 0.503


def test_small_leaves_share_launches():
    params = {f"w{i}": jax.ShapeDtypeStruct((64 + i, 128), jnp.float32) for i in range(64)}
    tx = lowbit.adamw(1e-3)
    text = jax.jit(tx.update).lower(params, jax.eval_shape(tx.init, params), params).as_text()
    assert text.count("@lowbit_optax_") == 2
