"""What XLA plans to hold for a step in the backward pass. Nothing of this size is allocated."""

import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.extend.backend import get_compile_options
from jaxlib.xla_client import DeviceList

import lowbit_optax as lowbit
from benchmarks import gpu_offline
from benchmarks.peak import clipped, through_step
from tests.backends.gpu import needs

DEPTH, WIDTH = 32, 1024
ROW = jax.ShapeDtypeStruct((4, WIDTH), jnp.float32)


@jax.checkpoint
def layer(x, weight):
    return jnp.tanh(x @ weight), None


def scanned(params, x, axis=0):
    return jax.lax.scan(layer, x, jnp.moveaxis(params, axis, 0))[0].sum()


def unrolled(params, x):
    for weight in params:
        x, _ = layer(x, weight)
    return x.sum()


def stack(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


MODELS = {
    "scanned": (scanned, stack(DEPTH, WIDTH, WIDTH)),
    "second axis": (functools.partial(scanned, axis=1), stack(WIDTH, DEPTH, WIDTH)),
    "unrolled": (unrolled, [stack(WIDTH, WIDTH)] * DEPTH),
}
OPTIMIZERS = {
    "plain": (lowbit.adamw, 1),
    "clipped": (lambda *args, **options: clipped(lowbit.adamw(*args, **options)), 2),
    "finite": (lambda *args, **options: optax.apply_if_finite(clipped(lowbit.adamw(*args, **options)), 3), 2),
    "accumulate": (lambda *args, **options: lowbit.accumulate(clipped(lowbit.adamw(*args, **options)), 4, bits=8), 1),
}


def compiled(train, model, tx):
    loss, params = MODELS[model]
    return jax.jit(train(loss, tx), donate_argnums=(0, 1)).lower(params, jax.eval_shape(tx.init, params), ROW).compile()


def gradients_held(step):
    """The temporaries, as a share of all the gradients."""
    return step.memory_analysis().temp_size_in_bytes / (4 * DEPTH * WIDTH**2)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_only_a_few_layers_gradients_are_held(model, name):
    make, passes = OPTIMIZERS[name]
    step = compiled(lowbit.step_in_backward, model, make(1e-3))
    assert gradients_held(step) < 0.2
    if model == "scanned":
        assert len(re.findall(r" while\(", step.as_text())) == 1 + passes


def test_the_ordinary_step_holds_them_all():
    assert gradients_held(compiled(through_step, "scanned", lowbit.adamw(1e-3))) >= 1


@needs.compiler
def test_on_a_gpu_offloaded_state_passes_through_a_layer_at_a_time():
    tx, card = OPTIMIZERS["finite"][0](1e-3, offload=True), gpu_offline.devices()[0]
    # A described card has no host memory to place arguments in. So they take the CPU's labels, and XLA is called bare.
    here = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "x"), jax.P())
    params, x = (type.update(sharding=here) for type in (MODELS["scanned"][1], ROW))
    shardings = lowbit.state_shardings(tx, params)
    state = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), jax.eval_shape(tx.init, params), shardings)
    step = jax.jit(lowbit.step_in_backward(scanned, tx), donate_argnums=(0, 1))
    module = step.trace(params, state, x).lower(lowering_platforms=("cuda",)).compiler_ir()
    memory = card.client.compile(module, DeviceList((card,)), get_compile_options(1, 1)).get_compiled_memory_stats()
    assert memory.temp_size_in_bytes < 0.2 * 4 * params.size
    assert memory.host_temp_size_in_bytes == 0
