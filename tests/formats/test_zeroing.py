"""Zeroing a moment's codes, as resetting momentum or recycling a unit does, against the same edit of Optax's state."""

import jax
import numpy as np
import optax
import pytest

import lowbit_optax as lowbit
from tests import oracle

SHAPE = (32, 256)
# Packed codes have fewer columns, but rows are whole at every width.
PARTS = {"all": np.s_[:], "rows": np.s_[::3], "columns": np.s_[:, ::3]}


def zeroed(state, names, part):
    return optax.tree.set(state, **{name: optax.tree.get(state, name).at[part].set(0) for name in names})


def trained(tx):
    return oracle.train(tx, oracle.normal(SHAPE), 10)[1]


@pytest.mark.parametrize(
    ("bits", "names", "parts"),
    [
        *((bits, ["mu"], PARTS) for bits in (8, 16, "fp8")),
        ({"mu": 4, "nu": 8}, ["mu"], ["all", "rows"]),
        *((bits, ["mu", "nu"], ["all", "rows"]) for bits in (8, 4, {"mu": 4, "nu": 2}, 2)),
    ],
    ids=str,
)
def test_zeroed_codes_are_zeros_and_the_rest_is_kept(bits, names, parts):
    state = trained(lowbit.adam(1.0, bits=bits))
    plain = lowbit.dequantize(state)
    assert oracle.error(plain[0].mu, trained(optax.adam(1.0))[0].mu) < (0.7 if bits == 2 else 0.5)
    for part in map(PARTS.get, parts):
        actual, expected = lowbit.dequantize(zeroed(state, names, part)), zeroed(plain, names, part)
        jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_a_zeroed_second_moment_takes_the_first_with_it():
    state, part = trained(lowbit.adam(1.0)), PARTS["columns"]
    actual = lowbit.dequantize(zeroed(state, ["nu"], part))[0]
    expected = zeroed(lowbit.dequantize(state), ["mu", "nu"], part)[0]
    np.testing.assert_array_equal(actual.nu, expected.nu)
    np.testing.assert_allclose(actual.mu, expected.mu, atol=1e-18)


@pytest.mark.parametrize("implementation", ["xla", None])
def test_training_goes_on_as_in_optax_after_a_reset(implementation):
    def moved(tx):
        state = zeroed(trained(tx), ["mu"], PARTS["all"])
        return oracle.train(tx, np.zeros(SHAPE, np.float32), 10, state=state, first=10)[0]

    ours, exact = moved(lowbit.adam(1.0, implementation=implementation)), moved(optax.adam(1.0))
    assert max(map(oracle.error, ours, exact)) < 0.02  # In every row.
