"""On eight devices, the results of one."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import NamedSharding

import lowbit_optax as lowbit
from tests import oracle
from tests.dispatch.meshes import BOTH, MESHES, collectives, make_mesh

ALIGNED = {
    "rows": ((64, 768), P(BOTH)),
    "ragged rows": ((16, 457), P(BOTH)),
    "columns": ((5, 1024), P(None, BOTH)),
    "grid": ((8, 1024), P("x", "y")),
    "stack": ((4, 8, 256), P("x", "y")),
    "narrow": ((256, 32), P(BOTH)),
    "kernel": ((3, 3, 64, 64), P(None, None, BOTH)),
    "vector": ((8192,), P(BOTH)),
    "small": ((8, 20), P(BOTH)),
    "replicated": ((32, 128), P()),
}
CUT = {"768": ((64, 768), P(None, BOTH)), "odd rows": ((1001, 768), P(None, BOTH)), "odd": ((64, 1000), P("x", "y"))}


def split(cases, dtype, mesh):
    params = oracle.normal({name: shape for name, (shape, _) in cases.items()}, dtype=dtype)
    return params, {name: NamedSharding(mesh, spec) for name, (_, spec) in cases.items()}


def train_sharded(tx, params, shardings, step=lowbit.step, steps=3):
    placed = jax.device_put(params, shardings)
    state = tx.init(placed)
    compiled = jax.jit(functools.partial(step, tx)).lower(placed, state, placed).compile()
    for number in range(steps):
        placed, state = compiled(jax.device_put(oracle.gradient(params, number), shardings), state, placed)
    return placed, state, compiled


@pytest.mark.parametrize("kind", MESHES)
@pytest.mark.parametrize(
    ("options", "dtype", "step"),
    [
        ({"bits": 8}, "float32", oracle.optax_step),
        ({"bits": 4, "weight_rounding": "residual8"}, "bfloat16", lowbit.step),
    ],
)
@pytest.mark.grid
def test_aligned_shards_need_no_communication(kind, options, dtype, step):
    tx, mesh = lowbit.adamw(0.1, **options), make_mesh(kind)
    # On a mixed mesh JAX drops the Auto axis from any vector that is split along both, under Optax too.
    cases = {name: case for name, case in ALIGNED.items() if (name, kind) != ("vector", "mixed")}
    params, shardings = split(cases, jnp.dtype(dtype), mesh)
    expected = oracle.train(tx, params, 3, step)
    *actual, compiled = train_sharded(tx, params, shardings, step)
    assert collectives(compiled) == []
    assert "lowbit_optax_" in compiled.as_text()
    chex.assert_trees_all_equal(jax.device_get(tuple(actual)), expected)
    for keys, array in jax.tree.leaves_with_path(actual[1]):
        if array.ndim and "replicated" not in str(keys):
            assert array.addressable_shards[0].data.size == array.size // 8, keys


def test_a_vector_cut_through_its_blocks():
    tx = lowbit.adamw(0.1)
    params, shardings = split({"w": ((4104,), P(BOTH))}, jnp.float32, make_mesh())
    actual, state, _ = train_sharded(tx, params, shardings)
    chex.assert_trees_all_equal(jax.device_get((actual, state)), oracle.train(tx, params, 3))
    assert state.inner[0].mu["w"].addressable_shards[0].data.size == 513


@pytest.mark.parametrize("bits", [8, 4])
def test_block_size_removes_the_communication(bits):
    params, shardings = split({"w": CUT["768"]}, jnp.float32, make_mesh())
    assert collectives(train_sharded(lowbit.adamw(0.1, bits=bits), params, shardings, steps=0)[2])
    assert not collectives(train_sharded(lowbit.adamw(0.1, bits=bits, block_size=96), params, shardings, steps=0)[2])


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    "tx",
    [lowbit.lamb(0.1), lowbit.adagrad(0.1), lowbit.adam(0.1, bits="rank1"), lowbit.adam(0.1, bits="factored"),
     optax.chain(optax.clip_by_global_norm(1.0), lowbit.adam(0.1)), optax.MultiSteps(lowbit.adam(0.1), 2)],
    ids=["lamb", "adagrad", "rank1", "factored", "clipped", "MultiSteps"],
)  # fmt: skip
@pytest.mark.grid
def test_other_rules(kind, tx):
    mesh = make_mesh(kind)
    params, shardings = split({"w": ALIGNED["grid"], "v": CUT["768"]}, jnp.float32, mesh)
    expected, _ = oracle.train(tx, params, 3)
    with jax.set_mesh(mesh):
        assert oracle.error(train_sharded(tx, params, shardings)[0], expected, params) < 2e-3


@pytest.mark.parametrize("kind", MESHES)
def test_state_shardings_places_a_jitted_init(kind):
    tx = optax.chain(optax.trace(0.9), lowbit.adamw(0.1, bits=4, weight_rounding="kahan"))
    mesh = make_mesh(kind)
    params, shardings = split(ALIGNED | CUT, jnp.bfloat16, mesh)
    wanted = lowbit.state_shardings(tx, jax.eval_shape(lambda: params), shardings)
    placed = jax.device_put(params, shardings)
    jitted = jax.jit(tx.init, out_shardings=wanted)(placed)
    for eager, array in zip(jax.tree.leaves(tx.init(placed)), jax.tree.leaves(jitted)):
        assert not array.ndim or eager.sharding.is_equivalent_to(array.sharding, array.ndim)
    assert lowbit.state_shardings(tx, placed) == wanted


def test_in_shardings_alone_and_a_state_split_more_than_its_parameter():
    tx, mesh = lowbit.adamw(0.1), make_mesh()
    params, shardings = split({"w": ALIGNED["rows"]}, jnp.float32, mesh)
    wanted, whole = lowbit.state_shardings(tx, params, shardings), NamedSharding(mesh, P())
    step = jax.jit(
        functools.partial(lowbit.step, tx), in_shardings=(whole, wanted, whole), out_shardings=(whole, wanted)
    )
    arguments = oracle.gradient(params, 0), tx.init(params), params
    chex.assert_trees_all_equal(jax.device_get(step(*arguments)), oracle.train(tx, params, 1))
    assert not [shapes for shapes, _ in collectives(step.lower(*arguments).compile()) if "u8" in shapes]


@pytest.mark.parametrize("init_inside", [False, True])
def test_inside_shard_map(init_inside):
    tx, mesh = lowbit.adamw(0.1, bits=4), make_mesh()
    cases = {name: ALIGNED[name] for name in ("rows", "narrow", "vector", "small", "replicated")}
    params, shardings = split(cases, jnp.bfloat16, mesh)
    specs, state_specs = jax.tree.map(lambda s: s.spec, (shardings, lowbit.state_shardings(tx, params, shardings)))
    mapped = functools.partial(jax.shard_map, mesh=mesh)
    step = mapped(
        functools.partial(lowbit.step, tx), in_specs=(specs, state_specs, specs), out_specs=(specs, state_specs)
    )
    init = mapped(tx.init, in_specs=(specs,), out_specs=state_specs) if init_inside else tx.init
    actual = oracle.train(tx, params, 3, lambda _, *args: step(*args), jax.jit(init)(params))
    chex.assert_trees_all_equal(jax.device_get(actual), oracle.train(tx, params, 3))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_inside_a_shard_map_over_some_axes(kind):
    mesh = make_mesh(kind)
    params, shardings = split({"w": ALIGNED["grid"]}, jnp.float32, mesh)

    def run(tx):
        specs = P("x"), jax.tree.map(lambda x: P("x") if x.ndim else P(), tx.init(params))
        step = functools.partial(lowbit.step, tx)
        mapped = jax.shard_map(step, mesh=mesh, axis_names={"x"}, in_specs=(*specs, P("x")), out_specs=specs)
        moved, _, compiled = train_sharded(tx, params, shardings, lambda _, *args: mapped(*args))
        return moved, collectives(compiled)

    actual, ours = run(lowbit.adamw(0.1))
    assert oracle.error(actual, oracle.train(lowbit.adamw(0.1), params, 3)[0], params) < 1e-3
    assert bool(ours) == bool(run(optax.adamw(0.1))[1])


def test_shard_map_refuses_to_cut_a_block():
    tx, params = lowbit.adam(0.1), {"w": jnp.ones((64, 768))}
    specs = jax.tree.map(lambda x: P(None, BOTH) if x.dtype == jnp.uint8 else P(), tx.init(params))
    update = jax.shard_map(
        tx.update, mesh=make_mesh(), in_specs=(P(None, BOTH), specs), out_specs=(P(None, BOTH), specs)
    )
    with pytest.raises(ValueError, match=r"'w' cut through its blocks.*divides 96"):
        jax.jit(update)(params, tx.init(params))


@pytest.mark.parametrize("check_vma", [True, False])
def test_replicas_round_alike(check_vma):
    tx, params = lowbit.adam(1e-3), oracle.normal(dtype=jnp.bfloat16)

    def step(grads, params):
        return lowbit.step(tx, jax.lax.pmean(grads, BOTH), tx.init(params), params)[0]

    moved = jax.jit(jax.shard_map(step, mesh=make_mesh(), in_specs=P(), out_specs=P(), check_vma=check_vma))(
        params, params
    )
    first, *others = (np.asarray(shard.data) for shard in moved["matrix"].addressable_shards)
    assert (first != params["matrix"]).any()
    assert all((other == first).all() for other in others)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_offloaded_and_sharded(kind):
    params, shardings = split(
        {name: ALIGNED[name] for name in ("rows", "grid", "vector", "small")}, jnp.float32, make_mesh(kind)
    )
    tx = lowbit.adamw(0.1, bits=4, offload=True)
    actual = oracle.train(tx, jax.device_put(params, shardings), 3)
    chex.assert_trees_all_equal(jax.device_get(actual), oracle.train(lowbit.adamw(0.1, bits=4), params, 3))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_dequantize_and_import_keep_the_split(kind):
    params, shardings = split({"w": ALIGNED["grid"]}, jnp.float32, make_mesh(kind))
    params, state, _ = train_sharded(lowbit.adam(0.1), params, shardings)
    plain = lowbit.dequantize(state)
    assert plain[0].nu["w"].addressable_shards[0].data.shape == (4, 256)
    assert lowbit.import_state(lowbit.adam(0.1, bits=4), plain, params).inner[0].nu["w"].addressable_shards[
        0
    ].data.shape == (4, 128)
