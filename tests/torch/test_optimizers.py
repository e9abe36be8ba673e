"""Each class against its namesake."""

import inspect

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import lowbit_optax
import lowbit_optax.torch as lowbit
from tests.torch.helpers import MATRIX, VECTOR, assert_same, error, flat, give_gradients, train, weights

NAMESAKES = [
    ("Adam", {"weight_decay": 0.3, "eps": 0.1}),
    ("Adam", {"weight_decay": 0.3, "decoupled_weight_decay": True, "maximize": True}),
    ("AdamW", {}),
    ("AdamW", {"amsgrad": True, "betas": (0.8, 0.9), "eps": 0.1}),
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("RMSprop", {"eps": 0.1}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.1, "weight_decay": 0.1}),
    ("Muon", {}),
    ("Muon", {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "momentum": 0.8}),
]


def scheduled(kind, device, **arguments):
    first, second = params = weights(MATRIX, MATRIX, device=device)
    optimizer = kind([{"params": [first]}, {"params": [second], "lr": 3e-3, "weight_decay": 0.02}], 1e-2, **arguments)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    for step in range(100):
        give_gradients(params, step)
        optimizer.step()
        scheduler.step()
    return flat(params)


@pytest.mark.parametrize(("name", "arguments"), NAMESAKES)
def test_32_bits_is_torch(name, arguments, device):
    expected = scheduled(getattr(torch.optim, name), device, **arguments)
    actual = scheduled(getattr(lowbit, name), device, bits=32, **arguments)
    # torch's Muon orthogonalises in bfloat16, which has 8 bits of precision.
    assert error(actual, expected, flat(weights(MATRIX, MATRIX))) < (2e-2 if name == "Muon" else 1e-4)


@pytest.mark.parametrize(("name", "arguments"), [NAMESAKES[i] for i in (2, 3, 6, 7, 9, 10)])
def test_8_bits_stays_close_to_torch_in_a_third_of_the_memory(name, arguments, device):
    expected = scheduled(getattr(torch.optim, name), device, **arguments)
    assert error(scheduled(getattr(lowbit, name), device, **arguments), expected, flat(weights(MATRIX, MATRIX))) < 0.03
    report = getattr(lowbit, name)(weights(MATRIX), **arguments).summary()
    assert report.bytes < report.float32_bytes * (0.43 if arguments.get("amsgrad") else 1 / 3)  # 8 + 16 + 16 bits


@pytest.mark.parametrize("name", sorted({name for name, _ in NAMESAKES}))
def test_arguments_and_defaults_are_torchs(name):
    ours = inspect.signature(getattr(lowbit, name)).parameters
    theirs = inspect.signature(getattr(torch.optim, name)).parameters
    modes = ("foreach", "fused", "capturable", "differentiable")
    assert [(key, x.default) for key, x in ours.items() if key != "options"] == [
        (key, x.default) for key, x in theirs.items() if key not in modes
    ]


@pytest.mark.parametrize(
    ("kind", "arguments", "tx"),
    [
        (lowbit.Lion, {"betas": (0.8, 0.9), "bits": 32}, optax.lion(0.01, 0.8, 0.9, weight_decay=0.1)),
        (lowbit.LAMB, {"eps": 0.1, "bits": 32}, optax.lamb(0.01, eps=0.1, weight_decay=0.1)),
        (lowbit.LARS, {"trust_coefficient": 0.5, "bits": 32}, optax.lars(0.01, 0.1, trust_coefficient=0.5)),
        (
            lowbit.AdEMAMix,
            {"betas": (0.9, 0.99, 0.995), "alpha": 3, "t_alpha": 10, "t_beta3": 15, "bits": 32},
            lowbit_optax.ademamix(0.01, 0.9, 0.99, 0.995, 3, t_alpha=10, t_beta3=15, weight_decay=0.1, bits=32),
        ),
        (lowbit.AnyPrecisionAdamW, {"variance_dtype": torch.float32}, optax.adamw(0.01, weight_decay=0.1)),
    ],
)
def test_the_classes_that_torch_lacks_are_optaxs(kind, arguments, tx, device):
    (param,) = weights(MATRIX)
    expected = jnp.array(param.detach().numpy())
    state = tx.init(expected)
    for step in range(20):
        give_gradients([param], step)
        updates, state = tx.update(jnp.array(param.grad.numpy()), state, expected)
        expected += updates
    actual = train(kind(weights(MATRIX, device=device), 0.01, weight_decay=0.1, **arguments), 20)
    assert error(actual, torch.tensor(np.array(expected)).flatten(), flat([param])) < 1e-4


@pytest.mark.parametrize(
    ("kind", "options"),
    [(lowbit.AdamW, {"bits": 4}), (lowbit.AdamW, {"bits": "rank1"}), (lowbit.LAMB, {}), (lowbit.AdamW, {"bits": 16})],
)
def test_addresses_and_dlpack_run_the_same_programs(kind, options, take_route):
    """The second run has no block program written in place, so it shows any that reads what another has overwritten."""
    expected = train(kind(weights(MATRIX), **options), 5)
    take_route("cpu through DLPack")
    assert error(train(kind(weights(MATRIX), **options), 5), expected, flat(weights(MATRIX))) < 1e-3


@pytest.mark.parametrize("mode", ["stochastic", "kahan", "residual8"])
def test_decay_reaches_bfloat16_weights(mode, device):
    param = torch.nn.Parameter(torch.ones(MATRIX, dtype=torch.bfloat16, device=device))
    optimizer = lowbit.AdamW([param], lr=1e-3, weight_decay=0.1, weight_rounding=None if mode == "stochastic" else mode)
    param.grad = torch.zeros_like(param)
    for _ in range(1000):
        optimizer.step()
    assert param.float().mean().item() == pytest.approx(0.905, abs=0.003)


def test_nearest_rounding_loses_small_steps():
    param = torch.nn.Parameter(torch.ones(VECTOR, dtype=torch.bfloat16))
    assert_same(train(lowbit.AdamW([param], lr=1e-4, weight_rounding="nearest"), 50), torch.ones(VECTOR))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_follow_float32_ones(dtype, route):
    params = weights(MATRIX, device=route, dtype=dtype)
    exact = [torch.nn.Parameter(params[0].detach().float())]
    start = flat(params)
    expected = train(torch.optim.AdamW(exact, 0.01), 30)
    assert error(train(lowbit.AdamW(params, 0.01, weight_rounding="kahan"), 30), expected, start) < 0.03


def test_anyprecision_keeps_each_part_in_its_type(device):
    params = weights(MATRIX, device=device, dtype=torch.bfloat16)
    optimizer = lowbit.AnyPrecisionAdamW(params, use_kahan_summation=True, compensation_buffer_dtype=torch.float32)
    train(optimizer, 1)
    types = {key.split()[0]: x.dtype for key, x in optimizer.state_dict()["state"][0].items() if x.ndim}
    assert types == {"exp_avg": torch.float32, "exp_avg_sq": torch.bfloat16, "residual": torch.float32}
