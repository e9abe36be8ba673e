"""Splits that cut through blocks: one device's results, with the codes at rest and few temporaries."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.sharding import Mesh, NamedSharding

import lowbit_optax as lowbit
from benchmarks.gpu_code import stepper
from tests import oracle
from tests.dispatch.meshes import BOTH, collectives, described, largest, make_mesh, spare_bytes

BY_ROWS = {
    "in pieces, and a row left over": ((8 * 37, 768), P(None, BOTH)),
    "shards of 16": ((8, 4, 128), P(None, None, BOTH)),
    "short blocks": ((16, 1000), P("x", "y")),
    "rows of two axes": ((16, 2, 6, 64), P("y", None, "x")),
    "to two axes": ((2, 12, 384), P(None, None, BOTH)),
}
UNEVEN = {"odd rows": ((201, 768), P(None, BOTH))}


def placed(cases, mesh):
    params = oracle.normal({path: shape for path, (shape, _) in cases.items()})
    return params, {path: NamedSharding(mesh, spec) for path, (_, spec) in cases.items()}


@functools.cache
def on_one_device(bits, steps=2):
    return oracle.train(lowbit.adamw(0.1, bits=bits), placed(BY_ROWS | UNEVEN, make_mesh())[0], steps)


def train(tx, params, shardings, state=None, steps=2):
    weights = jax.device_put(params, shardings)
    state = tx.init(weights) if state is None else state
    compiled = jax.jit(functools.partial(lowbit.step, tx)).lower(weights, state, weights).compile()
    for number in range(steps):  # A compiled function refuses results that are split otherwise than its arguments.
        weights, state = compiled(jax.device_put(oracle.gradient(params, number), shardings), state, weights)
    return weights, state, compiled


def share(array):
    return array.addressable_shards[0].data.size / array.size


OTHERS = [("auto", 8), ("explicit", 4), ("explicit", 8), ("mixed", 4), ("auto", 2)]


@pytest.mark.parametrize(("kind", "bits"), [("auto", 4), *(pytest.param(*x, marks=pytest.mark.slow) for x in OTHERS)])
def test_the_results_of_one_device(kind, bits):
    *actual, compiled = train(lowbit.adamw(0.1, bits=bits), *placed(BY_ROWS | UNEVEN, make_mesh(kind)))
    chex.assert_trees_all_equal(jax.device_get(tuple(actual)), on_one_device(bits))
    assert "lowbit_optax_" in compiled.as_text()
    assert largest(compiled, "all-gather") <= 201 * 6  # the scales of the odd rows
    for keys, array in jax.tree.leaves_with_path(actual[1]):
        is_uneven = array.dtype == jnp.int32 and "odd rows" in str(keys)
        assert not array.ndim or is_uneven or share(array) == 1 / 8, keys


@pytest.mark.parametrize(
    ("kind", "implementation"),
    [("auto", None), ("auto", "xla"), *(pytest.param("explicit", x, marks=pytest.mark.slow) for x in (None, "xla"))],
)
def test_only_gradients_and_weights_travel_and_in_pieces(kind, implementation):
    tx = lowbit.adamw(0.1, implementation=implementation)
    params, state = described(tx, {"w": ((4864, 24, 896), P("x", None, "y"))}, make_mesh(kind))
    compiled = stepper(tx).lower(params, state, params).compile()
    assert {(types.strip("(")[:3], name) for types, name in collectives(compiled)} == {("f32", "all-to-all")}
    assert spare_bytes(compiled, params) < 2
    for actual, expected in zip(*map(jax.tree.leaves, (compiled.output_shardings, (params, state)))):
        assert actual.is_equivalent_to(expected.sharding, expected.ndim)


@pytest.mark.parametrize("sizes", [(8,), pytest.param((3, 2), marks=pytest.mark.slow)])
def test_a_mesh_axis_that_no_axis_of_the_scales_divides(sizes):
    names = BOTH[: len(sizes)]
    mesh = Mesh(np.reshape(jax.devices()[: np.prod(sizes)], sizes), names)
    tx, (params, shardings) = lowbit.adamw(0.1), placed({"w": ((2, 6, 6, 384), P(None, None, None, names))}, mesh)
    with jax.set_mesh(mesh):
        *actual, compiled = train(tx, params, shardings)
    chex.assert_trees_all_equal(jax.device_get(tuple(actual)), oracle.train(tx, params, 2))
    assert {share(array) for array in jax.tree.leaves(actual[1]) if array.ndim} == {1 / mesh.size}
    assert all(isinstance(array.sharding, NamedSharding) for array in jax.tree.leaves(actual))
    assert all(types.strip("(").startswith("f32") for types, _ in collectives(compiled))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(6, 2, 2, 384), (15, 512)], ids=str)
def test_a_factored_mesh_under_a_wrapper_and_in_the_backward_pass(shape):
    mesh, tx = Mesh(jax.devices(), ("x",)), lowbit.adam(0.1)
    params, shardings = placed({"w": ((3, *shape), P(*[None] * len(shape), "x"))}, mesh)
    weights, wrapped = jax.device_put(params, shardings), optax.MultiSteps(tx, 1)

    def loss(params):
        return lax.scan(lambda total, w: (total + (w**2).sum(), None), 0.0, params["w"])[0]

    def shares(tree):
        return [share(array) for array in jax.tree.leaves(tree)]

    first = tx.init(weights)
    state = jax.jit(lowbit.step_in_backward(loss, tx))(weights, first)[1]
    assert jax.tree.leaves(state.scales)[0].sharding == jax.tree.leaves(first.scales)[0].sharding
    assert shares(jax.jit(wrapped.update)(weights, wrapped.init(weights), weights)[1].inner_opt_state) == shares(first)


def lazy_rmsprop():
    def update(grads, old, params=None):
        new = jax.tree.map(lambda g, nu: jnp.where(g > 0, 0.9 * nu + 0.1 * g * g, nu), grads, old)
        return jax.tree.map(lambda g, nu: -0.01 * g * lax.rsqrt(nu + 1e-3), grads, new), new

    return optax.GradientTransformation(optax.tree.zeros_like, update)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [lowbit.accumulate(lowbit.adam(0.1), 2), lowbit.amsgrad(0.1), lowbit.quantize(lazy_rmsprop()),
     optax.apply_if_finite(lowbit.adam(0.1, bits=2), 3)],
    ids=["accumulate", "amsgrad", "idle rows", "apply_if_finite"],
)  # fmt: skip
def test_explicit_types_of_codes_that_lie_apart(tx):
    params, shardings = placed({"w": ((32, 384), P("x", "y"))}, make_mesh("explicit"))
    chex.assert_trees_all_equal(jax.device_get(train(tx, params, shardings)[:2]), oracle.train(tx, params, 2))


def test_a_state_that_arrives_whole_leaves_split():
    tx, (params, shardings) = lowbit.adamw(0.1), placed({"w": ((64, 768), P(None, BOTH))}, make_mesh())
    state = jax.device_put(tx.init(params), NamedSharding(make_mesh(), P()))
    actual = oracle.train(tx, jax.device_put(params, shardings), 1, state=state)
    chex.assert_trees_all_equal(jax.device_get(actual), oracle.train(tx, params, 1))
    assert share(actual[1].inner[0].nu["w"]) == 1 / 8


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_inside_scan_and_cond(kind):
    tx, mesh = lowbit.adamw(0.1), make_mesh(kind)
    params, shardings = placed({"w": ((64, 768), P(None, BOTH))}, mesh)

    @jax.jit
    def twice(weights, state):
        def advance(carry, number):
            return lax.cond(number > 0, lambda w, s: lowbit.step(tx, w, s, w), lambda *same: same, *carry), None

        return lax.scan(advance, (weights, state), jnp.arange(3))[0]

    weights = jax.device_put(params, shardings)
    actual = twice(weights, tx.init(weights))
    chex.assert_trees_all_equal(jax.device_get(actual), twice(params, tx.init(params)))
    assert optax.tree.get(actual[1], "count") == 2
    assert {share(array) for array in jax.tree.leaves(actual) if array.ndim} == {1 / 8}


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.slow
def test_vmap_and_grad(kind):
    tx, mesh = lowbit.adamw(0.1), make_mesh(kind)
    start = oracle.normal((2, 32, 384))

    def moved(w):
        return lowbit.step(tx, w, tx.init(w), w)[0]

    split = jax.device_put(start, NamedSharding(mesh, P("x", None, "y")))
    with jax.set_mesh(mesh):
        actual = jax.jit(jax.vmap(moved))(split)
        slope = jax.jit(jax.grad(lambda w: moved(w).sum()))(split)
    np.testing.assert_array_equal(actual, [jax.jit(moved)(w) for w in start])
    np.testing.assert_allclose(slope, jax.jit(jax.grad(lambda w: moved(w).sum()))(start), atol=1e-3)
    assert share(actual) == 1 / 8


@pytest.mark.parametrize("spec", [P(None, BOTH), pytest.param(P(BOTH), marks=pytest.mark.slow)], ids=str)
def test_plain_xla_in_pieces(spec, monkeypatch):
    tx = lowbit.adamw(0.1, implementation="xla", bits=4)
    params, shardings = placed({"w": ((8 * 7, 384), spec)}, make_mesh())
    expected = oracle.train(lowbit.adamw(0.1, bits=4), params, 2)[0]
    monkeypatch.setattr("lowbit_optax.backends.xla._chunks._LEAST_ON_CPU", 7000)
    actual, _, compiled = train(tx, params, shardings)
    assert " while(" in compiled.as_text()
    assert oracle.error(actual, expected, params) < 1e-3
    assert bool(collectives(compiled)) == (spec != P(BOTH))


@pytest.mark.parametrize("kind", [pytest.param("auto", marks=pytest.mark.slow), "explicit"])
def test_a_vocabulary_grows_on_the_mesh(kind):
    tx = lowbit.adamw(0.1)
    small, shardings = placed({"w": ((64, 768), P(None, BOTH))}, make_mesh(kind))
    state = lowbit.import_state(tx, oracle.train(tx, small, 1)[1], jax.device_put(small, shardings))
    large = oracle.normal({"w": (72, 768)})
    actual = lowbit.import_state(tx, state, jax.device_put(large, shardings))
    chex.assert_trees_all_equal(jax.device_get(actual), lowbit.import_state(tx, jax.device_get(state), large))
    assert {share(array) for array in jax.tree.leaves(actual) if array.ndim} == {1 / 8}
    assert lowbit.summary(actual).device_bytes == 2 * 72 * (768 + 6 * 4) // 8
