"""State dicts that released versions saved after five steps, for rules that have other formats now."""

import pathlib

import optax
import pytest

import lowbit_optax.torch as lowbit
from tests.torch.helpers import MATRIX, VECTOR, error, next_update, train, weights

OPTIMIZERS = {
    "amsgrad": lambda named, **options: lowbit.Optimizer(named, optax.amsgrad(0.01), **options),
    "adamax-4": lambda named, bits=4: lowbit.Optimizer(named, optax.adamax(0.01), bits=bits),
    "adamw-amsgrad": lambda named, **options: lowbit.AdamW(named, 0.01, amsgrad=True, **options),
    "adamw-2": lambda named, bits=2: lowbit.AdamW(named, 0.01, bits=bits),
    "adam-2": lambda named, bits=2: lowbit.Optimizer(named, optax.adam(0.01), bits=bits),
}


def made(name, **options):
    return OPTIMIZERS[name](list(zip(("layer.weight", "layer.bias"), weights(MATRIX, VECTOR))), **options)


def saved(name):
    return lowbit.load(pathlib.Path(__file__).parents[1] / "fixtures" / f"torch-v1-{name}.pt")


@pytest.mark.parametrize(("name", "bound"), [("amsgrad", 0.03), ("adamax-4", 0.3), ("adamw-amsgrad", 0.03)])
def test_they_open_and_go_on(name, bound):
    exact, optimizer = made(name, bits=32), made(name)
    train(exact, 5)
    optimizer.load_state_dict(saved(name))
    expected = next_update(exact, 5)
    assert error(next_update(optimizer, 5), expected) < bound < error(next_update(made(name), 5), expected) / 2


@pytest.mark.parametrize("name", ["adamw-2", "adam-2"])
def test_six_and_a_half_bits_are_converted(name):
    def journey(optimizer):
        return sum(next_update(optimizer, step) for step in range(5, 105))

    exact, optimizer = made(name, bits=32), made(name)
    train(exact, 5)
    optimizer.load_state_dict(saved(name))
    assert optimizer.summary().bits_per_weight < 5.1  # Each row ends in a short block.
    ours, theirs = (x.state[x.param_groups[0]["params"][0]] for x in (optimizer, exact))
    if name == "adamw-2":
        assert error(ours["exp_avg_sq"].log(), theirs["exp_avg_sq"].log()) < 0.15
    else:  # `Optimizer` shows its codes.
        assert all(ours[key].count_nonzero() > 0.5 * ours[key].numel() for key in ours if key.endswith("nu"))
    assert error(journey(optimizer), journey(exact)) < 0.3


def test_other_options_are_still_refused():
    with pytest.raises(ValueError, match="does not fit"):
        made("amsgrad", bits=4).load_state_dict(saved("amsgrad"))
