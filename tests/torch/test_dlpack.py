"""The bridge for steps that need XLA."""

import jax
import pytest
import torch

import lowbit_optax.torch as lowbit
from lowbit_optax.torch.launch import _dlpack
from tests.torch.helpers import assert_same, error, flat, train, weights

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
WHOLE = (40, 128)


@pytest.fixture
def bridged(take_route):
    """An optimizer that has taken a step through DLPack, and the runner that took it."""

    def make(params):
        runners, call = [], _dlpack.ThroughDLPack.__call__
        take_route("cpu through DLPack")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                _dlpack.ThroughDLPack, "__call__", lambda self, *args: runners.append(self) or call(self, *args)
            )
            train(optimizer := lowbit.AdamW(params), 1)
        return optimizer, runners[0]

    return make


def test_a_16_bit_gradient_is_not_copied(bridged):
    _, runner = bridged(weights((512, 512), dtype=torch.bfloat16))
    compiled = runner._run.lower([spec.struct for spec in runner._specs], jax.numpy.ones(5)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 512 * 512 / 10


def test_torchs_cache_is_emptied_when_xla_lacks_memory(bridged):
    def run(*args):
        if not emptied:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return real(*args)

    expected = train(bridged(weights(WHOLE))[0], 1, 1)
    optimizer, runner = bridged(weights(WHOLE))
    real, emptied = runner._run, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "_run", run)
        patch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
        assert_same(train(optimizer, 1, 1), expected)


@cuda
@pytest.mark.parametrize("implementation", ["pallas", "xla"])
def test_a_cuda_view_need_not_be_aligned(implementation):
    expected = train(lowbit.AdamW(weights(WHOLE)), 2)
    (source,) = weights(WHOLE, device="cuda")
    param = torch.nn.Parameter(torch.cat([source.new_zeros(32), source.detach().flatten()])[32:].view(WHOLE))
    assert param.data_ptr() % 256 == 128
    assert error(train(lowbit.AdamW([param], implementation=implementation), 2), expected, flat([source])) < 0.01


@cuda
def test_pinned_weights_stay_off_cuda():
    param = torch.nn.Parameter(weights(WHOLE)[0].detach().pin_memory())
    expected = train(lowbit.AdamW(weights(WHOLE), implementation="xla"), 2)
    assert_same(train(lowbit.AdamW([param], implementation="xla"), 2), expected)
