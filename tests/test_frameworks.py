"""Flax linen, Flax NNX and Equinox. Their sharded examples run in tests/dispatch."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.serialization import from_bytes, to_bytes
from flax.training.train_state import TrainState

import lowbit_optax as lowbit
from tests import oracle


def test_boxes_and_frameworks_do_not_change_the_result():
    tx = lowbit.adamw(0.1, bits=4, weight_rounding="kahan")
    model = nnx.Linear(64, 128, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    bare = nnx.to_pure_dict(nnx.state(model))
    expected, _ = oracle.train(tx, bare, 3, step=oracle.optax_step)

    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    boxed = TrainState.create(
        apply_fn=None, params=jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), bare), tx=tx
    )
    for number in range(3):
        optimizer.update(model, oracle.gradient(nnx.state(model), number))
        boxed = boxed.apply_gradients(grads=oracle.gradient(boxed.params, number))
    chex.assert_trees_all_equal(nnx.to_pure_dict(nnx.state(model)), nn.unbox(boxed.params), expected)


@pytest.mark.parametrize("as_function", [False, True])
def test_an_nnx_mask(as_function):
    model = nnx.Sequential(nnx.Linear(64, 128, rngs=nnx.Rngs(0)), nnx.Linear(128, 64, rngs=nnx.Rngs(0)))

    def mask(tree):
        return jax.tree.map(lambda x: x.shape == (64, 128), tree)

    tx = lowbit.adam(0.1, full_precision=mask if as_function else mask(nnx.state(model)))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for _ in range(2):
        nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))(model, optimizer)
    assert oracle.bits_of(optimizer.opt_state, "layers/0/kernel") == {"mu": 32, "nu": 32}
    assert oracle.bits_of(optimizer.opt_state, "layers/1/kernel") == {"mu": 8, "nu": 8}
    assert lowbit.dequantize(optimizer.opt_state)[0].nu["layers"][1]["kernel"].shape == (128, 64)


def test_an_equinox_mask_that_is_itself_callable():
    params = eqx.filter(eqx.nn.MLP(64, 64, 128, 1, key=jax.random.key(0)), eqx.is_array)
    tx = lowbit.adam(0.1, full_precision=jax.tree.map(lambda x: x.shape == (128, 64), params))
    _, state = oracle.train(tx, params, 2)
    assert oracle.bits_of(state, "layers/0/weight") == {"mu": 32, "nu": 32}
    assert oracle.bits_of(state, "layers/1/weight") == {"mu": 8, "nu": 8}


@pytest.mark.parametrize("framework", ["linen", "nnx"])
def test_stable_embed(framework):
    tokens = jnp.arange(10)
    if framework == "linen":
        layer = lowbit.flax.StableEmbed(300, 100)
        params = layer.init(jax.random.key(0), tokens)["params"]
        layer = layer.bind({"params": params})
    else:
        layer = lowbit.nnx.StableEmbed(300, 100, rngs=nnx.Rngs(0))
        params = nnx.to_pure_dict(nnx.state(layer))
    table = np.asarray(params["stable_embedding"])
    assert np.abs(table).max() == pytest.approx((6 / 400) ** 0.5, rel=1e-3)
    rows = table[:10]
    expected = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(layer(tokens), expected, atol=1e-4)
    np.testing.assert_allclose(layer.attend(rows), rows @ table.T, atol=1e-5)
    state = lowbit.quantize(optax.lion(0.1), bits=4).init(params)
    assert oracle.bits_of(state, "stable_embedding") == {"mu": 32}


def test_our_train_state_and_optimizer_take_steps_and_share_checkpoints_with_flaxs():
    tx = lowbit.quantize(optax.adamw(0.1), bits=4)  # Only `step` rounds this one's weights stochastically.
    model = nnx.Linear(64, 128, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    bare = nnx.to_pure_dict(nnx.state(model))
    expected, _ = oracle.train(tx, bare, 2)

    optimizer = lowbit.nnx.Optimizer(model, tx, wrt=nnx.Param)
    state = lowbit.flax.TrainState.create(apply_fn=None, params=bare, tx=tx)
    for number in range(2):
        before, gradient = nnx.to_pure_dict(nnx.state(model)), oracle.gradient(nnx.state(model), number)
        changes = nnx.jit(lambda *args: args[0].update(*args[1:]))(optimizer, model, gradient)
        state = state.apply_gradients(grads=oracle.gradient(bare, number))
    chex.assert_trees_all_equal(nnx.to_pure_dict(nnx.state(model)), state.params, expected)
    chex.assert_trees_all_equal(nnx.to_pure_dict(changes), optax.tree.sub(expected, before))

    theirs = from_bytes(TrainState.create(apply_fn=None, params=bare, tx=tx), to_bytes(state))
    chex.assert_trees_all_equal(*(jax.tree.leaves(x) for x in (theirs, from_bytes(state, to_bytes(theirs)), state)))
    plain = nnx.Optimizer(model, tx, wrt=nnx.Param)
    chex.assert_trees_all_equal_structs(nnx.state(plain), nnx.state(optimizer))
    assert theirs.step == optimizer.step[...] == 2


def test_our_train_state_overwrites_what_flaxs_does():
    params = {"params": jnp.ones(4), "_overwrite_with_gradient": jnp.ones(2)}
    states = [
        kind.create(apply_fn=None, params=params, tx=optax.sgd(0.1)) for kind in (lowbit.flax.TrainState, TrainState)
    ]
    chex.assert_trees_all_close(*(state.apply_gradients(grads=oracle.like(params, 0)).params for state in states))
