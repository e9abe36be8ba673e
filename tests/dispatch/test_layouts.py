"""Moments that do not follow their parameters' tree or shape, and idle ones, on eight devices."""

import functools

import jax
import optax
import optax.contrib
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import lowbit_optax as lowbit
from tests import oracle
from tests.transforms import rules

RULES = {
    "records": rules.by_leaf(rules.adam, layout="records"),
    "flatten": optax.flatten(optax.adam(0.1)),
    "galore": optax.contrib.galore(0.1, rank=8),
    "MultiSteps": optax.MultiSteps(optax.adam(0.1), 2),
}


@pytest.mark.grid
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("way", ["split", "replicated in shard_map"])
def test_the_result_of_one_device(name, way):
    tx, params = lowbit.quantize(RULES[name]), rules.start()
    mesh = jax.make_mesh((8,), ("x",), axis_types=(AxisType.Auto,))
    placed = jax.device_put(params, NamedSharding(mesh, P("x") if way == "split" else P()))
    state = jax.jit(tx.init, out_shardings=lowbit.state_shardings(tx, placed))(placed)
    step = functools.partial(lowbit.step, tx)
    if way != "split":
        step = jax.shard_map(step, mesh=mesh, in_specs=P(), out_specs=P())
    actual, state = oracle.train(tx, placed, 4, lambda _, *args: step(*args), state)
    assert oracle.error(actual, oracle.train(tx, params, 4)[0], params) < 0.005
    assert {"ratio8", "log8"} <= set(rules.formats(state).values())
