"""Our own state dicts and torch.optim's, in torch and into JAX."""

import jax
import numpy as np
import optax
import pytest
import torch

import lowbit_optax
import lowbit_optax.torch as lowbit
from tests.torch.helpers import (
    MATRIX,
    VECTOR,
    assert_same,
    copies,
    error,
    flat,
    give_gradients,
    next_update,
    reloaded,
    train,
    weights,
)


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        (lowbit.AdamW, torch.float32, {"bits": 4}),
        (lowbit.AdamW, torch.float32, {"bits": "rank1"}),
        (lowbit.AdamW, torch.bfloat16, {}),
        (lowbit.AdamW, torch.bfloat16, {"weight_rounding": "residual8"}),
        (lowbit.AdEMAMix, torch.float32, {}),
    ],
)
def test_resuming_is_exact(kind, dtype, options, device):
    first = kind(weights(MATRIX, device=device, dtype=dtype), lr=0.02, **options)
    train(first, 3)
    saved = reloaded(first.state_dict())
    assert {type(x) for state in saved["state"].values() for x in state.values()} == {torch.Tensor}
    second, third = kind(copies(first), **options), kind(copies(first), **options)
    second.load_state_dict(saved)
    third.load_state_dict(first.state_dict())  # It must not share the first's tensors.
    expected = train(first, 3, 3)
    assert_same(train(second, 3, 3), expected)
    assert_same(train(third, 3, 3), expected)


@pytest.mark.parametrize("bits", [8, {"mu": 8, "nu": 32}])
def test_other_options_are_refused_unless_converting(bits):
    first = lowbit.AdamW([("w", *weights(MATRIX))], bits=bits)
    train(first, 5)
    second = lowbit.AdamW([("w", *copies(first))], bits=32)
    with pytest.raises(ValueError, match=r"'w' does not fit.*bits=8.*convert=True"):
        second.load_state_dict(first.state_dict())
    second.load_state_dict(first.state_dict(), convert=True)
    assert error(next_update(second, 5), next_update(first, 5)) < 1e-3


def test_a_checkpoint_taken_after_betas_changed_resumes_exactly():
    first = lowbit.AdamW(weights(MATRIX), bits=4)
    train(first, 3)
    first.param_groups[0]["betas"] = (0.999, 0.999)
    second = lowbit.AdamW(copies(first), bits=4)
    second.load_state_dict(first.state_dict())
    assert_same(train(second, 2, 3), train(first, 2, 3))


def test_named_parameters_are_matched_by_name_and_hooks_run():
    first = lowbit.AdamW(zip("ab", weights(VECTOR, VECTOR)))
    train(first, 2)
    second = lowbit.AdamW(zip("ba", weights(VECTOR, VECTOR)))
    seen = []
    second.register_load_state_dict_pre_hook(lambda _, saved: saved["optimizer"])
    second.register_load_state_dict_post_hook(lambda optimizer: seen.append(len(optimizer.state)))
    second.load_state_dict({"optimizer": first.state_dict()})
    assert_same(second.state_dict()["state"][0], first.state_dict()["state"][1])
    assert seen == [2]


def _key(saved, ending):
    return next(key for key in saved["state"][1] if key.endswith(ending))


def _rename(saved, old, new):
    saved["state"][1] = {key.replace(old, new): x for key, x in saved["state"][1].items()}


DAMAGES = {
    "'b'.*scales0' is missing": lambda saved: saved["state"][1].pop(_key(saved, "scales0")),
    "'b'.*'step' is missing": lambda saved: saved["state"][1].pop("step"),
    "'b'.*must be torch.int32": lambda saved: saved["state"][1].update({_key(saved, "scales0"): torch.zeros(32, 2)}),
    "'b'.*not a tensor": lambda saved: saved["state"][1].update(step="3"),
    "'b'.*cannot read": lambda saved: _rename(saved, " v1 ", " v9 "),
    "'b'.*made for shape": lambda saved: _rename(saved, "x136", "x135"),
    "'b'.*AdamW keeps": lambda saved: saved["state"][1].update(square_avg=torch.zeros(MATRIX)),
    "Group 0 has 3": lambda saved: saved["param_groups"][0]["params"].append(2),
    "2 parameter groups": lambda saved: saved["param_groups"].append({"params": []}),
    "betas must be": lambda saved: saved["param_groups"][0].update(betas=(0.9, 0.99, 0.999)),
    r"state\[1\] is a list": lambda saved: saved["state"].update({1: []}),
    "has 'state' and": lambda saved: saved.pop("state"),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_damaged_state_dict_changes_nothing(message):
    source, target = (lowbit.AdamW(zip("ab", weights(MATRIX, MATRIX)), lr) for lr in (0.1, 0.2))
    train(source, 2)
    train(target, 1)
    saved, before = reloaded(source.state_dict()), reloaded(target.state_dict())
    DAMAGES[message](saved)
    with pytest.raises(ValueError, match=message):
        target.load_state_dict(saved)
    assert_same(target.state_dict()["state"], before["state"])
    assert target.state_dict()["param_groups"] == before["param_groups"]


FROM_TORCH = [
    ("AdamW", {}, optax.adamw(0.01, weight_decay=0.01)),
    ("AdamW", {"amsgrad": True, "weight_decay": 0}, optax.amsgrad(0.01)),
    ("SGD", {"momentum": 0.9, "nesterov": True}, optax.sgd(0.01, 0.9, nesterov=True)),
    ("RMSprop", {"momentum": 0.5}, optax.rmsprop(0.01, 0.99, eps_in_sqrt=False, momentum=0.5)),
    ("Adagrad", {}, optax.adagrad(0.01)),
]


@pytest.mark.parametrize(("name", "arguments"), [*(case[:2] for case in FROM_TORCH), ("Muon", {})])
def test_torchs_state_dicts_load_with_their_hyperparameters(name, arguments, device):
    theirs = getattr(torch.optim, name)(weights(MATRIX, device=device), 0.01, **arguments)
    train(theirs, 20)
    ours = getattr(lowbit, name)(copies(theirs))
    ours.load_state_dict(reloaded(theirs.state_dict()))
    assert error(next_update(ours, 20), next_update(theirs, 20)) < 0.03


def like_flax(arrays):
    return {"dense": {"kernel": arrays["weight"].T, "bias": arrays["bias"]}}


def assert_carries(theirs, tx, step, tolerance):
    named = dict(zip(("weight", "bias"), theirs.param_groups[0]["params"]))
    state = lowbit.state_to_jax(reloaded(theirs.state_dict()), named, tx, like_flax)
    params = like_flax({name: x.detach().numpy().copy() for name, x in named.items()})
    give_gradients(named.values(), step)
    updates, _ = jax.jit(tx.update)(like_flax({name: x.grad.numpy() for name, x in named.items()}), state, params)
    actual = flat(torch.tensor(np.array(updates["dense"][name]).T) for name in ("kernel", "bias"))
    assert error(actual, next_update(theirs, step)) < tolerance


@pytest.mark.parametrize(("name", "arguments", "tx"), FROM_TORCH)
def test_torchs_states_carry_into_jax(name, arguments, tx):
    theirs = getattr(torch.optim, name)(weights(MATRIX, VECTOR), 0.01, **arguments)
    train(theirs, 60)
    # Optax's AMSGrad takes its maximum after the bias correction, which moves by a 120th in this step.
    assert_carries(theirs, tx, 60, 0.01 if "amsgrad" in arguments else 1e-3)


def test_our_states_carry_into_jax():
    ours = lowbit.AdamW(weights(MATRIX, VECTOR), 0.01, bits=4)
    train(ours, 10)
    assert_carries(ours, lowbit_optax.adamw(0.01, weight_decay=0.01), 10, 0.03)
    with pytest.raises(ValueError, match=r"tx keeps \['mu'\]"):
        lowbit.state_to_jax(ours.state_dict(), zip("ab", copies(ours)), optax.lion(0.01))
