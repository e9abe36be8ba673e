"""Broadcasts and reductions that the CPU kernel takes over from XLA."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lowbit_optax as lowbit
from lowbit_optax.fusion import _regions
from tests import oracle


@pytest.fixture(autouse=True)
def every_leaf_is_large(monkeypatch):
    monkeypatch.setattr(_regions, "SMALL", 0)


def statistics(narrow=jnp.bfloat16):
    """Ends a chain with a value that depends on every kind of reduction and broadcast."""

    def mixed(x, weight):
        for axis in range(x.ndim):
            others = tuple(i for i in range(x.ndim) if i != axis)
            top, least = (x * weight).max(others, keepdims=True), (weight * weight).min(axis, keepdims=True)
            x += jnp.where(top > 2, least, x.mean(others, keepdims=True)) + top.astype(narrow) * (weight > 0)
        return x

    return optax.stateless_with_tree_map(mixed)


@pytest.mark.parametrize("shape", [(130, 257), (5, 27, 128), (70, 3, 50), (3, 20)], ids=str)
def test_every_axis_gives_what_optax_does(shape):
    params, rule = oracle.normal({"w": shape}), optax.chain(optax.trace(0.9), statistics())
    # The first step reads a state of zeros, which is exact.
    actual, _ = oracle.train(lowbit.quantize(rule, min_size=0), params, 1)
    chex.assert_trees_all_close(actual, oracle.train(rule, params, 1, oracle.optax_step)[0], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda module: module.lamb(0.1),
        lambda module: module.lars(0.1),
        lambda module: optax.chain(optax.clip_by_global_norm(1.0), module.sgd(0.1, 0.9)),
    ],
    ids=["lamb", "lars", "clipped"],
)
def test_norms_are_optaxs(make):
    params = oracle.normal({"a": (33, 200), "b": (33, 200), "bias": (200,)})
    expected, _ = oracle.train(make(optax), params, 1, oracle.optax_step)
    chex.assert_trees_all_close(oracle.train(make(lowbit), params, 1)[0], expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
@pytest.mark.parametrize(("bits", "reduce"), [("rank1", np.max), ("factored", np.mean)])
def test_threads_share_out_the_rows_of_a_fold(bits, reduce, implementation):
    grads = oracle.normal({"w": (1100, 301)})
    tx = lowbit.adam(0.1, b2=0.5, bits=bits, implementation=implementation)
    _, state = tx.update(grads, tx.init(grads))
    stored = {x.shape: x for x in jax.tree.leaves(state) if x.dtype == np.float32}
    for axis, shape in enumerate([(1, 301), (1100, 1)]):
        np.testing.assert_allclose(stored[shape], reduce(np.square(grads["w"]) / 2, axis, keepdims=True), rtol=1e-5)


def test_on_a_mesh_of_one_device():
    tx, params = lowbit.adam(0.1, bits="rank1"), oracle.normal({"w": (70, 256)})
    expected, _ = oracle.train(tx, params, 1)
    with jax.set_mesh(jax.make_mesh((1, 1), ("x", "y"), devices=jax.devices()[:1])):
        actual, _ = oracle.train(tx, jax.device_put(params, jax.P("x", "y")), 1)
    np.testing.assert_allclose(actual["w"], expected["w"], rtol=1e-6, atol=1e-6)


def test_grad_flows_through_a_fold():
    params, rule = oracle.normal({"w": (70, 128)}), optax.chain(optax.trace(0.9), statistics(jnp.float32))

    def slope(tx):
        return jax.jit(jax.grad(lambda g: jnp.sin(tx.update(g, tx.init(params), params)[0]["w"]).sum()))(params)

    assert oracle.error(slope(lowbit.quantize(rule)), slope(rule)) < 1e-4
