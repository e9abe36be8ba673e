"""`step_in_backward`, `accumulate` and launches in pieces, on eight devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import lowbit_optax as lowbit
from lowbit_optax.dispatch import _wide
from lowbit_optax.fusion import _regions, _schedule
from tests import oracle
from tests.backward import models
from tests.backward.compare import clipped, ordinary
from tests.backward.frameworks import FRAMEWORKS
from tests.backward.models import TOKENS

ADAMW = clipped(lowbit.adamw(0.01))


def mesh_of(kind):
    return jax.make_mesh((8,), ("rows",), axis_types=(kind,))


def split(params, mesh, axis=-2):
    """Each array along one axis, if that divides."""

    def placed(x):
        spec = [None] * x.ndim
        if x.ndim > 1 and x.shape[axis] % 8 == 0:
            spec[axis] = "rows"
        return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))

    return jax.tree.map(placed, params)


def run(train_step, tx, params):
    state, train_step = tx.init(params), jax.jit(train_step)
    for _ in range(2):
        params, state, _ = train_step(params, state, TOKENS)
    return params


def assert_as_on_one_device(loss, tx, params, mesh, axis=-2):
    placed = split(params, mesh, axis)
    actual = run(lowbit.step_in_backward(loss, tx), tx, placed)
    assert oracle.error(actual, run(ordinary(loss, tx), tx, params), params) < 2e-3
    for new, old in zip(*map(jax.tree.leaves, (actual, placed))):
        assert new.ndim < 3 or new.sharding.is_equivalent_to(old.sharding, new.ndim)


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_framework(name):
    loss, params = FRAMEWORKS[name]()
    assert_as_on_one_device(loss, ADAMW, params, mesh_of(AxisType.Auto), axis=0 if name == "linen" else -2)


@pytest.mark.slow
def test_an_accumulator_on_a_split_through_blocks():
    tx = lowbit.accumulate(ADAMW, 2, bits=8)
    assert_as_on_one_device(models.scanned, tx, models.parameters(), mesh_of(AxisType.Auto), axis=-1)


@pytest.mark.parametrize("tx", [ADAMW, pytest.param(lowbit.accumulate(ADAMW, 2), marks=pytest.mark.slow)])
def test_explicit_axes(tx):
    def loss(layers, tokens):
        def layer(x, weight):
            whole = weight if jax.typeof(weight).sharding.mesh.empty else jax.reshard(weight, jax.P())
            return jnp.tanh(x @ whole), None

        return jnp.square(jax.lax.scan(layer, jax.nn.one_hot(tokens, 128), layers)[0]).sum()

    params, mesh = oracle.normal((3, 128, 128)) / 8, mesh_of(AxisType.Explicit)
    expected = run(ordinary(loss, tx), tx, params)
    with jax.set_mesh(mesh):
        actual = run(lowbit.step_in_backward(loss, tx), tx, split(params, mesh))
    assert oracle.error(actual, expected, params) < 2e-3 and actual.sharding.spec == jax.P(None, "rows", None)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_one_bad_element_of_a_large_split_gradient_is_found(kind):
    tx, mesh = optax.apply_if_finite(lowbit.sgd(1.0, 0.5), 2), mesh_of(kind)
    ones, bad = split([np.ones((512, 512), np.float32), np.diag(np.float32([1] * 511 + [np.inf]))], mesh)
    advance, state = jax.jit(lambda *args: lowbit.step(tx, *args)[0]), tx.init(ones)
    np.testing.assert_array_equal([advance(ones, state, ones), advance(bad, state, ones)], [0 * ones, ones])


def test_data_parallel_inside_shard_map():
    def averaged(params, tokens):
        return jax.lax.pmean(jnp.square(models.scan(params["layers"], params["embed"][tokens])).mean(), "rows")

    def whole(params, tokens):
        return jnp.square(models.scan(params["layers"], params["embed"][tokens])).mean()

    specs = {"in_specs": (jax.P(), jax.P(), jax.P("rows")), "out_specs": jax.P()}
    train_step = jax.shard_map(lowbit.step_in_backward(averaged, ADAMW), mesh=mesh_of(AxisType.Auto), **specs)
    params = models.parameters()
    assert oracle.error(run(train_step, ADAMW, params), run(ordinary(whole, ADAMW), ADAMW, params), params) < 2e-3


@pytest.mark.parametrize(("bits", "kind"), [("rank1", AxisType.Explicit), ("factored", AxisType.Auto)])
def test_statistics_along_axes_are_taken_in_pieces(bits, kind, monkeypatch):
    tx, params, mesh = lowbit.adam(0.1, bits=bits), oracle.normal((3, 40, 128)), mesh_of(kind)
    expected, _ = oracle.train(tx, params, 2)
    for module in (_regions, _schedule):
        monkeypatch.setattr(module, "SMALL", 1000)
    monkeypatch.setattr(_wide, "_LEAST_SIZE", 1000)
    jax.clear_caches()
    actual = split(params, mesh)
    state, advance = tx.init(actual), jax.jit(lambda *args: lowbit.step(tx, *args))
    for number in range(2):
        actual, state = advance(split(oracle.gradient(params, number), mesh), state, actual)
    assert oracle.error(actual, expected, params) < 2e-3
