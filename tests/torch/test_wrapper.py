"""`Optimizer`, around any Optax transformation."""

import jax
import jax.numpy as jnp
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
    error,
    flat,
    give_gradients,
    next_update,
    reloaded,
    train,
    weights,
)

NAMES = ("layer.weight", "layer.bias")
CLIPPED = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.adamw(optax.linear_schedule(0.02, 0, 20), eps=0.01, weight_decay=0.5, mask=dict(zip(NAMES, (True, False)))),
)


def named(device="cpu"):
    return list(zip(NAMES, weights(MATRIX, VECTOR, device=device)))


def in_optax(tx, steps, **extra):
    tensors = dict(named())
    params = {name: jnp.array(x.detach().numpy()) for name, x in tensors.items()}
    state, update = tx.init(params), jax.jit(tx.update)
    for step in range(steps):
        give_gradients(tensors.values(), step)
        updates, state = update({name: x.grad.numpy() for name, x in tensors.items()}, state, params, **extra)
        params = optax.apply_updates(params, updates)
    return flat(torch.tensor(np.array(params[name])) for name in NAMES)


def test_norms_masks_and_schedules_see_the_whole_group(route):
    optimizer = lowbit.Optimizer(named(route), CLIPPED)
    assert error(train(optimizer, 10), in_optax(CLIPPED, 10), flat(weights(MATRIX, VECTOR))) < 0.02
    assert optimizer.summary().bits_per_weight < 18


@pytest.mark.parametrize(
    "tx",
    [
        optax.noisy_sgd(0.1, key=0),
        optax.adafactor(0.1, min_dim_size_to_factor=16),
        optax.contrib.schedule_free_adamw(0.1),
        lowbit_optax.adamw(0.01, bits=4),
    ],
    ids=["random keys", "factored", "a copy of the weights", "quantized already"],
)
def test_other_kinds_of_state_step_and_resume(tx, device):
    options = {} if "lowbit" in tx.init.__module__ else {"bits": 32}
    optimizer = lowbit.Optimizer(named(device), tx, **options)
    train(optimizer, 2)
    optimizer.load_state_dict(reloaded(optimizer.state_dict()))
    assert error(train(optimizer, 3, 2), in_optax(tx, 5), flat(weights(MATRIX, VECTOR))) < 1e-3


def test_extra_arguments_and_schedulers():
    optimizer = lowbit.Optimizer(named(), optax.polyak_sgd(), lr=1.0)
    torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)
    params = optimizer.param_groups[0]["params"]
    give_gradients(params, 0)
    optimizer.step(value=torch.tensor(300.0))
    expected = in_optax(optax.chain(optax.polyak_sgd(), optax.scale(0.5)), 1, value=300.0)
    assert error(flat(params), expected, flat(weights(MATRIX, VECTOR))) < 1e-4


def test_a_missing_gradient_leaves_the_weight_and_its_state():
    optimizer = lowbit.Optimizer(named(), optax.adamw(0.1), bits={"mu": 4})
    weight, bias = optimizer.param_groups[0]["params"]
    train(optimizer, 2)
    before, moved = reloaded([weight.data, {k: x for k, x in optimizer.state[weight].items() if x.ndim}]), bias.clone()
    weight.grad = None
    optimizer.step()
    assert_same([weight.data, {k: x for k, x in optimizer.state[weight].items() if x.ndim}], before)
    assert (bias != moved).all()

    saved = optimizer.state_dict()
    with pytest.raises(ValueError, match=r"'layer\.weight' does not fit"):
        lowbit.Optimizer(named(), optax.adamw(0.1)).load_state_dict(saved)


def test_refusals():
    with pytest.raises(TypeError, match="Optax transformation"):
        lowbit.Optimizer(named(), optax.adam)
    with pytest.raises(ValueError, match="Give bits to it"):
        train(lowbit.Optimizer(named(), lowbit_optax.adam(0.1), bits=4), 1)
    first, second = weights(VECTOR, VECTOR)
    optimizer = lowbit.Optimizer([first, second.requires_grad_(False)], optax.adam(0.1))
    first.grad = torch.ones(VECTOR)
    optimizer.step()
    second.requires_grad_()
    with pytest.raises(ValueError, match="add_param_group"):
        optimizer.step()


def test_groups_share_one_norm_and_resume():
    def grouped():
        return lowbit.Optimizer([{"params": [pair]} for pair in named()], CLIPPED)

    first, second = grouped(), grouped()
    train(first, 5)
    second.load_state_dict(reloaded(first.state_dict()))
    for ours, theirs in zip(second.param_groups, first.param_groups):
        ours["params"][0].data.copy_(theirs["params"][0])
    assert_same(actual := train(second, 5, 5), train(first, 5, 5))
    bias = slice(-VECTOR[0], None)  # Alone, its gradient would be clipped 25 times less.
    assert error(actual[bias], in_optax(CLIPPED, 10)[bias], flat(weights(MATRIX, VECTOR))[bias]) < 1e-3


def test_a_late_group_has_its_own_count_rate_and_decay():
    def run(make):
        first, second = weights(VECTOR, VECTOR)
        optimizer = make([first])
        train(optimizer, 3)
        optimizer.add_param_group({"params": [second], "lr": 0.3, "weight_decay": 0.5})
        optimizer.load_state_dict(reloaded(optimizer.state_dict()))
        train(optimizer, 1, 3)
        optimizer.state[second]["mine"] = 1
        train(optimizer, 1, 4)
        optimizer.load_state_dict(reloaded(optimizer.state_dict()))
        assert optimizer.state[second]["mine"] == 1
        return train(optimizer, 1, 5)

    actual = run(lambda params: lowbit.Optimizer(params, optax.adam(1.0), 0.1))
    torch.testing.assert_close(actual, run(lambda x: torch.optim.AdamW(x, 0.1, weight_decay=0)), rtol=1e-4, atol=1e-5)


def test_other_options_are_converted_on_request():
    first, second = (lowbit.Optimizer(named(), optax.adamw(0.1), **options) for options in ({"bits": {"mu": 4}}, {}))
    train(first, 3)
    second.load_state_dict(first.state_dict(), convert=True)
    assert error(next_update(second, 3), next_update(first, 3)) < 0.03
