"""One trace of a rule serves parameters of every shape."""

from unittest import mock

import pytest
import torch

import lowbit_optax.torch as lowbit
from lowbit_optax import fusion
from lowbit_optax.backends.cpu import _llvm
from tests.torch.helpers import error, flat, train, weights

SHAPES = [(3, 256), (3, 2), (33, 131), (5, 7, 6, 3), (1001,), (2,), (1,), ()]


@pytest.mark.parametrize(
    ("kind", "dtype", "arguments"),
    [
        (lowbit.AdamW, torch.bfloat16, {"bits": 4, "weight_rounding": "residual8"}),
        (lowbit.Adam, torch.float32, {"bits": {"mu": 2, "nu": 16}, "block_size": 8}),
        (lowbit.Adagrad, torch.float32, {"initial_accumulator_value": 0.5}),
    ],
)
def test_each_shape_steps_as_its_own_trace_does(kind, dtype, arguments, take_route):
    def run():
        params = weights(*SHAPES, dtype=dtype)
        optimizer = kind(params, 0.1, min_size=0, **arguments)
        train(optimizer, 3)
        for keeper in optimizer._keepers():
            assert list(keeper.store.specs.values()) == keeper.store.flat.specs
        return params

    params = run()
    take_route("cpu among XLA's work")
    for start, actual, expected in zip(weights(*SHAPES, dtype=dtype), params, run()):
        torch.testing.assert_close(actual, expected, rtol=2**-22, atol=2**-24)  # XLA fuses other products.
        assert start.numel() < 3 or not torch.equal(actual, start)


def test_new_shapes_are_neither_traced_nor_compiled_for():
    train(lowbit.AdamW(weights((40, 130), (130,))), 1)
    shapes = [(41 + i, 131 + i) for i in range(10)] + [(131 + i,) for i in range(10)]
    with mock.patch.object(fusion, "trace") as trace, mock.patch.object(_llvm, "address_of") as compile:
        actual = train(lowbit.AdamW(weights(*shapes)), 2)
    assert not trace.called and not compile.called
    assert error(actual, train(torch.optim.AdamW(weights(*shapes)), 2), flat(weights(*shapes))) < 0.02
