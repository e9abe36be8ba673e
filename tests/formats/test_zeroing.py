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


POOLED = [4, {"mu": 4, "nu": 2}, 2]
# With one value in a block, or few, all of its codes are alike, which is what a zeroed array looks like too.
GRADIENTS = {
    "noise": lambda x: x,
    "constant": lambda x: -np.ones_like(x),
    "one to a block": lambda x: x * (np.arange(SHAPE[1]) % 128 == 5),
    "over many octaves": lambda x: x * 2.0 ** (np.arange(SHAPE[1]) % 8),
}


@pytest.mark.grid
@pytest.mark.parametrize("bits", POOLED, ids=str)
@pytest.mark.parametrize("implementation", ["xla", None])
def test_one_half_of_a_pooled_pair_can_be_zeroed(bits, implementation):
    tx, zeros = lowbit.adam(1.0, bits=bits, implementation=implementation), np.zeros(SHAPE, np.float32)
    update, moments = jax.jit(tx.update), jax.jit(lambda state: lowbit.dequantize(state)[0])
    for name, shaped in GRADIENTS.items():
        gradients = shaped(np.random.default_rng(0).standard_normal((60, *SHAPE), np.float32))
        state = tx.init(zeros)
        for gradient in gradients[:40]:
            state = update(gradient, state)[1]
            np.testing.assert_array_equal(moments(state).nu > 0, gradient != 0, name)  # None is taken for zeroed.
        before = moments(state)
        assert before.mu.any()
        for part in (PARTS["all"], PARTS["rows"]):
            after = moments(zeroed(state, ["nu"], part))
            np.testing.assert_array_equal(after.nu, before.nu.at[part].set(0), name)
            np.testing.assert_array_equal(after.mu, before.mu.at[part].set(0), name)
            after = moments(zeroed(state, ["mu"], part))
            np.testing.assert_array_equal(after.mu, before.mu.at[part].set(0), name)
            np.testing.assert_array_equal(after.nu > 0, before.nu > 0, name)

        # The second moment has lost its lowest bits. The steps must be as long as after an exact edit.
        reset = zeroed(state, ["mu"], PARTS["all"])
        assert not update(zeros, reset)[0].any(), name
        exact = lowbit.import_state(tx, zeroed(lowbit.dequantize(state), ["mu"], PARTS["all"]), zeros)
        sizes = []
        for state in (reset, exact):
            moved = 0
            for gradient in gradients[40:]:
                step, state = update(gradient, state)
                moved += step
            sizes.append(np.abs(moved).mean())
        assert 0.8 < sizes[0] / sizes[1] < 1.25, name


def test_a_released_block_with_a_half_that_is_all_zero_is_kept():
    """Before the sign bit of its scale said otherwise, that was how equal values could be stored."""
    state = lowbit.adam(1.0, bits=4).update(-np.ones(SHAPE, np.float32), trained(lowbit.adam(1.0, bits=4)))[1]
    state = optax.tree.set(state, mu=optax.tree.get(state, "mu") * 0 + 0x11, nu=optax.tree.get(state, "nu") * 0)
    assert not lowbit.dequantize(state)[0].nu.any()
    scales = state.scales | {"0/mu": jax.tree.map(lambda word: word & (2**31 - 1), state.scales["0/mu"])}
    plain = lowbit.dequantize(state._replace(scales=scales))[0]
    assert (plain.mu < 0).all() and (plain.nu > 0).all()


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
