"""Saved states come back whole, or are refused."""

import pickle

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

import lowbit_optax as lowbit
from tests import oracle

SHAPES = {"dense": {"kernel": (32, 256), "bias": (256,)}, "embed": (40, 130)}


def through_orbax(state, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", target)


def through_msgpack(state, target, folder):
    return flax.serialization.from_bytes(target, flax.serialization.to_bytes(state))


def through_pickle(state, target, folder):
    return pickle.loads(pickle.dumps(state))


LIBRARIES = pytest.mark.parametrize("reload", [through_orbax, through_msgpack, through_pickle])


@LIBRARIES
@pytest.mark.parametrize(
    ("saved", "resumed"),
    [
        ({"bits": 8, "offload": True}, {"offload": False}),
        ({"bits": 4, "weight_rounding": "residual8"}, {"offload": True}),
        ({"bits": "rank1", "full_precision": "embed"}, {}),
        ({"bits": "bfloat16", "weight_rounding": "kahan"}, {}),
    ],
    ids=str,
)
def test_resuming_is_exact(reload, saved, resumed, tmp_path):
    start = oracle.normal(SHAPES, dtype=jnp.bfloat16)
    before, after = lowbit.adamw(0.1, **saved), lowbit.adamw(0.1, **saved | resumed)
    params, state = oracle.train(before, start, 2)
    restored = reload(state, after.init(start), tmp_path)
    chex.assert_trees_all_equal(
        *(
            jax.device_get(oracle.train(tx, params, 2, state=s, first=2))
            for tx, s in ((before, state), (after, restored))
        )
    )


@LIBRARIES
@pytest.mark.parametrize(
    ("saved", "resumed", "named"),
    [
        ({"bits": "fp8"}, {}, "bits=(fp8|8)"),
        ({"bits": 32}, {}, "bits=(32|8)"),
        ({}, {"bits": 32}, "bits=(32|8)"),
        ({"block_size": 256}, {}, "block(_size)?=(256|128)"),
        ({"full_precision": "embed"}, {}, "embed|40x130"),
        ({}, {"full_precision": "embed"}, "embed|40x130"),
        ({"weight_rounding": "kahan"}, {"weight_rounding": "residual8"}, "kahan|residual8"),
        ({"weight_rounding": "kahan"}, {}, "kahan|no residuals"),
    ],
    ids=str,
)
def test_another_format_is_refused_by_name(reload, saved, resumed, named, tmp_path):
    start, tx = oracle.normal(SHAPES, dtype=jnp.bfloat16), lowbit.adamw(0.1, **resumed)
    with pytest.raises(ValueError, match=named):
        tx.update(start, reload(lowbit.adamw(0.1, **saved).init(start), tx.init(start), tmp_path), start)


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optax.MultiSteps(optax.chain(optax.clip(1.0), tx), 2)])
def test_a_running_optax_job_moves_to_few_bits(wrap):
    plain, ours = wrap(optax.adamw(0.1)), wrap(lowbit.adamw(0.1))
    params, state = oracle.train(plain, oracle.normal(SHAPES), 9)
    imported = lowbit.import_state(ours, state, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(imported, ours.init(params))
    actual, expected = (
        oracle.train(tx, params, 3, state=s, first=9)[0] for tx, s in ((ours, imported), (plain, state))
    )
    assert oracle.error(actual, expected, params) < 0.02


@pytest.mark.parametrize("through_float32", [False, True])
def test_one_layer_moves_to_32_bits_mid_run(through_float32):
    params, state = oracle.train(lowbit.adamw(0.1), oracle.normal(SHAPES))
    tx = lowbit.adamw(0.1, full_precision="embed")
    moved = lowbit.import_state(tx, lowbit.dequantize(state) if through_float32 else state, params)
    chex.assert_trees_all_equal(moved.inner[0].nu["embed"], lowbit.dequantize(state)[0].nu["embed"])
    assert oracle.error(lowbit.dequantize(moved)[0].mu, lowbit.dequantize(state)[0].mu) <= (
        0.01 if through_float32 else 0
    )
    assert optax.tree.get(oracle.train(tx, params, 1, state=moved)[1], "count") == 6


def test_moving_between_formats_keeps_the_residuals():
    params, state = oracle.train(
        lowbit.adamw(0.01, bits=4, weight_rounding="kahan"), oracle.normal(SHAPES, dtype=jnp.bfloat16)
    )
    moved = lowbit.import_state(lowbit.adamw(0.01, bits=16, weight_rounding="kahan"), state, params)
    chex.assert_trees_all_equal(moved.residuals, state.residuals)
    assert oracle.error(lowbit.dequantize(moved)[0].nu, lowbit.dequantize(state)[0].nu) < 1e-3


def test_a_chain_that_gains_round_weights_can_be_imported():
    params = oracle.normal(SHAPES)
    _, state = oracle.train(optax.chain(optax.scale_by_adam(), optax.scale(-0.1)), params)
    tx = optax.chain(lowbit.scale_by_adam(), optax.scale(-0.1), lowbit.round_weights())
    assert optax.tree.get(lowbit.import_state(tx, (*state, None), params), "count") == 5


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda params: optax.lion(0.1).init(params), "has no '0/nu/dense/bias'"),
        (lambda params: optax.amsgrad(0.1).init(params), "0/nu_max/dense/bias"),
        (lambda params: optax.adam(0.1).init(params | {"embed": jnp.ones((130, 40))}), r"\(130, 40\) at '0/mu/embed'"),
        (lambda params: lowbit.adam(0.1).init(params | {"embed": jnp.ones((130, 40))}), r"\(130, 40\) at '0/mu/embed'"),
    ],
)
def test_importing_the_wrong_state(source, message):
    params = oracle.normal(SHAPES)
    with pytest.raises(ValueError, match=message):
        lowbit.import_state(lowbit.adam(0.1), source(params), params)
