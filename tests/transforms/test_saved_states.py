"""States saved by released versions decode to the same values, and train on.

A file in fixtures/ is never rewritten. `python -m tests.transforms.test_saved_states` saves those of new cases.
"""

import pathlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import lowbit_optax as lowbit
from lowbit_optax.formats import FORMATS, choose
from lowbit_optax.transforms import _plan
from tests import oracle

FOLDER = pathlib.Path(__file__).parents[1] / "fixtures"
WIDTHS = [4, 8, 16, 32, "fp8", "bfloat16", "rank1", "factored"]
CASES = {f"v1-adam-{bits}": lowbit.adam(0.1, bits=bits, min_size=0) for bits in WIDTHS}
CASES |= {f"v1-sgd-{bits}": lowbit.sgd(0.1, 0.5, bits=bits, min_size=0) for bits in (4, 8, 16, "fp8")}
CASES |= {f"v1-rmsprop-{bits}": lowbit.rmsprop(0.1, bits=bits, min_size=0) for bits in (2, 4)}
CASES |= {
    "v1-adam-4-2": lowbit.adam(0.1, bits={"mu": 4, "nu": 2}, min_size=0),
    "v1-adam-ratio2": lowbit.adam(0.1, bits=2, min_size=0),
    "v1-sgd-signed2": lowbit.sgd(0.1, 0.5, bits=2, min_size=0),
    "v1-accumulate-8": lowbit.accumulate(lowbit.sgd(0.1), 5, bits=8, min_size=0),
    "v1-accumulate-16": lowbit.accumulate(lowbit.sgd(0.1), 5, min_size=0),
    "v1-ademamix-4-kahan": lowbit.ademamix(0.1, bits=4, min_size=0, weight_rounding="kahan"),
    "v1-lion-residual8": lowbit.lion(0.1, min_size=0, block_size=32, weight_rounding="residual8"),
}
# Pooled pairs again, with the flag in their scale words.
CASES |= {f"v1-adam-{name}-flagged": CASES[f"v1-adam-{name}"] for name in ("4", "4-2", "ratio2")}
# When these were saved, a signed moment took 4 bits under `bits=2`.
WIDER = {"v1-adam-2": CASES["v1-adam-ratio2"], "v1-sgd-2": CASES["v1-sgd-signed2"]}
WIDER["v1-adam-2-4"] = lowbit.adam(0.1, bits={"mu": 2, "nu": 4}, min_size=0)


def params():
    return oracle.normal({"ragged": (2, 133), "narrow": (45, 3)}, dtype=jnp.bfloat16)


def as_bytes(tree, prefix):
    return {
        prefix + jax.tree_util.keystr(keys): np.frombuffer(np.asarray(x).tobytes(), np.uint8)
        for keys, x in jax.tree.leaves_with_path(tree)
    }


def with_four_bits(tx, monkeypatch):
    """The tree that `init` gave then."""
    with monkeypatch.context() as patch:
        patch.setattr(_plan, "choose", lambda width, **role: choose(width, **role | {"linear": False}))
        return tx.init(params())


def restored(name, blank):
    saved = dict(np.load(FOLDER / f"{name}.npz"))
    assert as_bytes(blank, "state").keys() == {key for key in saved if key.startswith("state")}
    state = jax.tree.map_with_path(
        lambda keys, x: saved["state" + jax.tree_util.keystr(keys)].view(x.dtype).reshape(x.shape), blank
    )
    return saved, state


@pytest.mark.parametrize("name", CASES | WIDER)
def test_a_saved_state_opens(name, monkeypatch):
    tx = (CASES | WIDER)[name]
    saved, state = restored(name, with_four_bits(tx, monkeypatch) if name in WIDER else tx.init(params()))
    for key, value in as_bytes(lowbit.dequantize(state), "decoded").items():
        np.testing.assert_allclose(value.view(np.float32), saved[key].view(np.float32), rtol=1e-6, err_msg=key)
    moved, _ = oracle.train(tx, params(), 1, state=state, first=4)
    # Each weight is rounded up or down by chance, so it may be the saved one's neighbour.
    np.testing.assert_allclose(oracle.flat(moved), saved["next"], rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize("name", WIDER)
def test_a_wider_state_restored_with_no_target_is_converted(name, monkeypatch):
    tx = WIDER[name]
    _, old = restored(name, with_four_bits(tx, monkeypatch))
    state = lowbit.import_state(tx, serialization.msgpack_restore(serialization.to_bytes(old)), params())
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params()))
    for new, kept in zip(*(jax.tree.leaves(lowbit.dequantize(x)) for x in (state, old))):
        assert oracle.error(new, kept) < 0.6  # Three levels take 0.45 from Gaussian values.


def test_every_format_has_a_saved_state():
    saved = {format for tx in CASES.values() for format in oracle.formats(jax.eval_shape(tx.init, params())).values()}
    assert saved >= FORMATS.keys()


if __name__ == "__main__":
    for name, tx in CASES.items():
        if not (FOLDER / f"{name}.npz").exists():
            _, state = oracle.train(tx, params(), 4)
            after = oracle.flat(oracle.train(tx, params(), 1, state=state, first=4)[0]).astype(np.float32)
            arrays = as_bytes(state, "state") | as_bytes(lowbit.dequantize(state), "decoded")
            np.savez_compressed(FOLDER / f"{name}.npz", next=after, **arrays)
