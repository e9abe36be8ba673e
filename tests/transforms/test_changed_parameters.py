"""`import_state` carries a run over layers that are unfrozen, added or removed, and a vocabulary that has grown."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lowbit_optax as lowbit
from tests import oracle

SHAPES = oracle.SHAPES  # a quantized matrix, and a bias in float32
TX = lowbit.adamw(0.1)


@functools.cache
def trained(tx=TX, dtype="float32"):
    return oracle.train(tx, oracle.normal(dtype=jnp.dtype(dtype)), 3)


def moments(state, name="nu"):
    return optax.tree.get(lowbit.dequantize(state), name)


def test_a_layer_is_added_and_removed_again():
    params, state = trained()
    more = params | {"head": jnp.ones((32, 256))}
    grown = lowbit.import_state(TX, state, more)
    chex.assert_trees_all_equal(moments(grown), moments(state) | {"head": jnp.zeros((32, 256))})
    chex.assert_trees_all_equal(lowbit.import_state(TX, grown, params), state)
    moved, grown = lowbit.step(TX, more, grown, more)
    chex.assert_trees_all_equal(moved["matrix"], lowbit.step(TX, params, state, params)[0]["matrix"])
    assert (moved["head"] < 1).all() and optax.tree.get(grown, "count") == 4


def frozen(tx, *paths, others=None):
    labels = {path: "frozen" if path in paths else "trained" for path in SHAPES}
    return optax.partition({"trained": tx, "frozen": others or optax.set_to_zero()}, labels)


@pytest.mark.parametrize("after", [frozen(TX), TX, lowbit.quantize(frozen(optax.adamw(0.1)))], ids=["same", "no", "in"])
def test_a_layer_is_unfrozen(after):
    params, state = trained()
    before = lowbit.import_state(frozen(TX, "bias"), state, params)
    assert len(jax.tree.leaves(moments(before))) == 1
    imported = lowbit.import_state(after, before, params)
    chex.assert_trees_all_equal_structs(imported, after.init(params))
    chex.assert_trees_all_equal(moments(imported), moments(state) | {"bias": jnp.zeros(256)})
    assert optax.tree.get(imported, "count") == optax.tree.get(imported, "dither_step") == 3


def test_a_layer_that_gets_an_optimizer_of_its_own_counts_from_zero():
    params, state = trained()
    before = lowbit.import_state(frozen(TX, "bias"), state, params)
    parts = lowbit.import_state(frozen(TX, "bias", others=lowbit.lion(0.1)), before, params).inner_states
    assert {name: optax.tree.get(part, "count") for name, part in parts.items()} == {"trained": 3, "frozen": 0}


@pytest.mark.parametrize(("shape", "tolerance"), [((40, 256), 0), ((32, 300), 0.02)])
def test_a_vocabulary_grows(shape, tolerance):
    params, state = trained()
    grown = lowbit.import_state(TX, state, params | {"matrix": jnp.ones(shape)})
    for name in ("mu", "nu"):
        actual = np.array(moments(grown, name)["matrix"])
        assert oracle.error(actual[:32, :256], moments(state, name)["matrix"]) <= tolerance
        actual[:32, :256] = 0
        assert actual.shape == shape and not actual.any()


def test_new_rows_start_as_init_has_them_and_old_ones_keep_their_residuals():
    tx = lowbit.adagrad(0.1, initial_accumulator_value=0.25, weight_rounding="kahan")
    params, state = trained(tx, "bfloat16")
    grown = lowbit.import_state(tx, state, params | {"matrix": jnp.ones((40, 256), jnp.bfloat16)})
    np.testing.assert_allclose(moments(grown, "sum_of_squares")["matrix"][32:], 0.25, rtol=1e-2)
    (old,), (new,) = state.residuals.values(), grown.residuals.values()
    assert old["matrix"].any()
    chex.assert_trees_all_equal(new, old | {"matrix": jnp.pad(old["matrix"], [(0, 8), (0, 0)])})


def test_a_state_with_no_moments_is_refused():
    with pytest.raises(ValueError, match="has no '0/trace/bias'"):
        lowbit.import_state(lowbit.sgd(0.1, 0.9), optax.sgd(0.1).init(trained()[0]), trained()[0])


def test_back_to_plain_optax():
    params, state = trained()
    chex.assert_trees_all_equal(lowbit.import_state(optax.adamw(0.1), state, params), lowbit.dequantize(state))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (SHAPES | {"matrix": (16, 256)}, r"\(32, 256\) at '0/mu/matrix'.*may grow along one axis"),
        (SHAPES | {"matrix": (64, 512)}, r"\(32, 256\) at '0/mu/matrix'.*may grow along one axis"),
        ({"kernel": (32, 256), "bias": (256,)}, "'0/mu/matrix', which belongs to no parameter.*'kernel'.*rename"),
    ],
)
def test_changes_that_would_lose_state_are_refused(shapes, message):
    with pytest.raises(ValueError, match=message):
        lowbit.import_state(TX, trained()[1], oracle.normal(shapes))
