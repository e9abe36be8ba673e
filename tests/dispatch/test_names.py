"""Flax and Haliax shard the state by the names of its axes, which must spread it evenly and train as one device."""

import functools
import pickle
from contextlib import nullcontext

import chex
import flax.linen as nn
import jax
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax import P
from jax.sharding import NamedSharding

import lowbit_optax as lowbit
from tests import oracle
from tests.dispatch.meshes import collectives, largest, make_mesh, spare_bytes

TX, START = lowbit.adamw(0.1, bits=4), {"w": (64, 768)}
RULES = (("mlp", "x"), ("embed", "y"))


@functools.cache
def expected():
    return oracle.train(TX, oracle.normal(START), 2)


def boxed():
    return {"w": nn.LogicallyPartitioned(oracle.normal(START)["w"], ("mlp", "embed"))}


def shares(tree):
    return {x.addressable_shards[0].data.size / x.size for x in jax.tree.leaves(tree) if x.ndim}


@pytest.mark.filterwarnings("ignore:`with mesh")
@pytest.mark.parametrize("context", ["set_mesh", pytest.param("with mesh", marks=pytest.mark.slow), "rules alone"])
def test_logical_axes(context):
    mesh, params = make_mesh(), boxed()
    around = jax.set_mesh(mesh) if context == "set_mesh" else mesh if context == "with mesh" else nullcontext()
    with around, nn.logical_axis_rules(RULES):
        shapes = jax.eval_shape(lambda: (params, TX.init(params)))
    shardings = nn.logical_to_mesh_sharding(nn.get_partition_spec(shapes), mesh, RULES)
    params, state = jax.jit(lambda: (params, TX.init(params)), out_shardings=shardings)()
    step = jax.jit(functools.partial(lowbit.step, TX), out_shardings=shardings).lower(params, state, params).compile()
    for number in range(2):
        params, state = step(jax.device_put(oracle.gradient(params, number), shardings[0]), state, params)
    chex.assert_trees_all_equal(jax.device_get(jax.tree.leaves((params, state))), jax.tree.leaves(expected()))
    assert shares(state) == {1 / 8}
    assert ("u8" in str(collectives(step))) == (context == "rules alone")


@pytest.mark.filterwarnings("ignore:Sharded by its axis names")
def test_with_nothing_in_context_codes_travel_but_in_pieces():
    mesh = make_mesh()
    params = {"w": nn.LogicallyPartitioned(jax.ShapeDtypeStruct((4864, 896), "f4"), ("mlp", "embed"))}
    shapes = params, jax.eval_shape(TX.init, params)
    shardings = nn.logical_to_mesh_sharding(nn.get_partition_spec(shapes), mesh, RULES)
    params, state = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), nn.unbox(shapes), shardings)
    step = jax.jit(lambda p, s, g: oracle.optax_step(TX, g, s, p), out_shardings=shardings, donate_argnums=(0, 1))
    compiled = step.lower(params, state, params).compile()
    assert largest(compiled, "all-gather") <= 4864 * 7  # the scales
    assert spare_bytes(compiled, params) < 4 + 2  # The updates take 4.


def test_a_tree_with_moved_names_is_still_the_parameters_tree():
    mesh, params = make_mesh(), boxed()
    shardings = lowbit.state_shardings(TX, params, NamedSharding(mesh, P("x", "y")))
    with jax.set_mesh(mesh), nn.logical_axis_rules(RULES):
        state = jax.jit(TX.init, out_shardings=shardings)(params)
    assert list(state.inner[0].mu["w"].names) == [("x", "y"), None]
    assert jax.tree.structure(lowbit.dequantize(state)) == jax.tree.structure(optax.adamw(0.1).init(params))
    unpickled = pickle.loads(pickle.dumps(jax.device_get(state)))
    assert jax.tree.structure(jax.eval_shape(TX.update, params, unpickled, params)[0]) == jax.tree.structure(params)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.grid
def test_nnx(kind):
    with jax.set_mesh(make_mesh(kind)):
        model = nnx.Dict(w=nnx.Param(oracle.normal(START)["w"], out_sharding=("x", "y")))
        optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
        for number in range(2):
            grads = jax.device_put(oracle.gradient(nnx.state(model), number), P("x", "y"))
            nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))(model, optimizer, grads)
    chex.assert_trees_all_equal(jax.device_get(model["w"][...]), expected()[0]["w"])
    assert shares(optimizer.opt_state) == {1 / 8}


@pytest.mark.parametrize("mapping", [{"embed": ("x", "y")}, {"mlp": "x", "embed": "y"}], ids=["fsdp", "and tensor"])
def test_haliax(mapping):
    hax = pytest.importorskip("haliax")
    tx = lowbit.adamw(0.1, bits=4, weight_rounding="kahan")
    params = {"w": hax.named(oracle.normal(START, dtype="bfloat16")["w"], ("mlp", "embed"))}
    alone = jax.jit(functools.partial(lowbit.step, tx))(params, tx.init(params), params)
    with jax.set_mesh(make_mesh()), hax.axis_mapping(mapping):
        params = hax.shard(params)
        actual = hax.named_jit(functools.partial(lowbit.step, tx))(params, hax.named_jit(tx.init)(params), params)
    chex.assert_trees_all_equal(*(jax.device_get(jax.tree.leaves(x)) for x in (actual, alone)))
    assert shares(actual) == {1 / 8}
    assert lowbit.summary(actual[1]).device_bytes * 8 == lowbit.summary(alone[1]).bytes


def test_a_haliax_state_that_was_saved_with_bare_scales(tmp_path):
    hax = pytest.importorskip("haliax")
    params = {"w": hax.named(oracle.normal(START)["w"], ("mlp", "embed"))}
    state = oracle.train(TX, params, 1)[1]
    bare = jax.tree.map(lambda x: x.array, state.scales, is_leaf=hax.is_named_array)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", state._replace(scales=bare))
    imported = lowbit.import_state(TX, ocp.StandardCheckpointer().restore(tmp_path / "saved"), params)
    chex.assert_trees_all_equal(imported, state)
