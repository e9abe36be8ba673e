"""States that a released version stored in other formats than `init` now chooses are converted, and train on.

Each file holds a state after four steps, its decoded values, and the weights after one more step from `params()`.
"""

import pathlib

import chex
import flax.linen as nn
import jax
import optax
import optax.contrib
import orbax.checkpoint as ocp
import pytest
from flax import serialization, traverse_util

import lowbit_optax as lowbit
from tests import oracle

FOLDER = pathlib.Path(__file__).parents[1] / "fixtures"
LATE = optax.conditionally_transform(optax.scale_by_rms(), lambda step: step >= 100)
CASES = {
    "v1-amsgrad": lambda m: optax.chain(optax.clip(1.0), m.amsgrad(0.1, min_size=0), optax.ema(0.5)),
    "v1-adamax": lambda m: m.quantize(optax.adamax(0.1), min_size=0),
    "v1-galore": lambda m: m.quantize(optax.contrib.galore(0.1, rank=2), min_size=0),
    "v1-flatten": lambda m: m.quantize(optax.flatten(optax.adam(0.1)), min_size=0),
    "v1-late-partner": lambda m: m.quantize(optax.chain(optax.trace(0.9), LATE), min_size=0),
    "v1-injected": lambda m: optax.inject_hyperparams(m.adamw)(0.1, bits={"mu": 4}, min_size=0),
}


def params():
    return oracle.normal({"dense": {"kernel": (4, 133), "bias": (5,)}})


def load(name):
    """The file's contents, and the state in it as the objects that a pickle would give."""
    saved = serialization.msgpack_restore((FOLDER / f"{name}.msgpack").read_bytes())
    blank = CASES[name](lowbit).init(params())

    def with_saved_scales(keys, node):
        if not isinstance(node, lowbit.QuantizedState):
            return node
        found = saved["state"]
        for key in keys:
            found = found[jax.tree_util.keystr((key,), simple=True)]
        return node._replace(scales=found["scales"])

    target = jax.tree.map_with_path(with_saved_scales, blank, is_leaf=lambda x: isinstance(x, lowbit.QuantizedState))
    return saved, serialization.from_state_dict(target, saved["state"])


def without_a_target(library, state, folder):
    if library == "msgpack":
        return serialization.msgpack_restore(serialization.to_bytes(state))
    if library == "orbax":
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / "state", state)
            checkpointer.wait_until_finished()
            return checkpointer.restore(folder / "state")
    return state


@pytest.mark.grid
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("library", ["msgpack", "orbax", "pickle"])
def test_import_state_converts_it(name, library, tmp_path):
    (saved, old), tx = load(name), CASES[name](lowbit)
    state = lowbit.import_state(tx, without_a_target(library, old, tmp_path), params())
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params()))
    decoded = serialization.to_state_dict(lowbit.dequantize(state))
    for actual, expected in zip(jax.tree.leaves(decoded), jax.tree.leaves(saved["decoded"]), strict=True):
        assert not expected.any() or oracle.error(actual, expected) < 0.03
    assert oracle.error(oracle.train(tx, params(), 1, state=state, first=4)[0], saved["next"], params()) < 0.03


@pytest.mark.parametrize("name", ["v1-amsgrad", "v1-flatten", "v1-injected"])
def test_unconverted_it_goes_on_as_it_did(name):
    saved, old = load(name)
    moved, _ = oracle.train(CASES[name](lowbit), params(), 1, state=old, first=4)
    assert oracle.error(moved, saved["next"], params()) < 1e-3


@pytest.mark.parametrize("name", ["v1-late-partner", "v1-adamax"])
def test_unconverted_and_unsafe_it_is_refused(name):
    with pytest.raises(ValueError, match=r"'dense/bias' is stored as ratio8.*import_state"):
        CASES[name](lowbit).update(params(), load(name)[1], params())


@pytest.mark.parametrize("library", ["msgpack", "orbax"])
def test_boxed_parameters(library, tmp_path):
    boxed = jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), params())
    before, after = (optax.chain(optax.trace(0.5), lowbit.adam(0.1, bits=bits, min_size=0)) for bits in (8, 16))
    _, state = oracle.train(before, boxed, 2)
    converted = lowbit.import_state(after, without_a_target(library, state, tmp_path), boxed)
    chex.assert_trees_all_equal(converted, lowbit.import_state(after, state, boxed))


@pytest.mark.parametrize("options", [{"bits": 4, "weight_rounding": "kahan"}, {"bits": "rank1"}], ids=str)
def test_keys_that_were_joined_at_slashes_and_split_again(options):
    tx, start = lowbit.adamw(0.1, min_size=64, **options), optax.tree.cast(params(), "bfloat16")
    _, state = oracle.train(tx, start, 2)
    flat = traverse_util.flatten_dict(serialization.to_state_dict(state), sep="/")
    chex.assert_trees_all_equal(lowbit.import_state(tx, traverse_util.unflatten_dict(flat, sep="/"), start), state)
