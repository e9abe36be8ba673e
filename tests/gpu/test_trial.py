"""The first-use check, with an interpreter or the emulator standing in for the card."""

import re
import warnings

import chex
import jax
import jax.numpy as jnp
import pytest

import lowbit_optax as lowbit
from lowbit_optax import _trial, cpu, pallas, xla
from tests import oracle
from tests.gpu import compiled, needs


@pytest.fixture
def on_card(monkeypatch):
    """Makes the CPU's default go through the trial, with a given kernel. Returns the list of the kernel's calls."""

    def install(kernel):
        calls = []
        monkeypatch.setattr(cpu, "run", lambda program, leaves, after: _trial.run(program, leaves))
        monkeypatch.setattr(_trial, "_is_present", lambda device: True)
        monkeypatch.setattr(pallas, "run", lambda program, leaves: calls.append(leaves) or kernel(program, leaves))
        return calls

    _trial._fault.cache_clear()
    jax.clear_caches()
    yield install
    _trial._fault.cache_clear()
    jax.clear_caches()


def train(shapes, dtype="float32", **options):
    return oracle.train(lowbit.adamw(0.1, **options), oracle.normal(shapes, dtype=jnp.dtype(dtype)), 1)[0]


@needs.no_gpu
def test_a_kernel_is_tried_once_for_all_shapes(on_card):
    calls = on_card(xla.run)
    with warnings.catch_warnings(action="error"):
        train({"a": (512, 512), "b": (256, 1024)})
    assert sorted(leaves[0].layout.shape for leaves in calls) == [(32, 512), (256, 1024), (512, 512)]


@needs.no_gpu
@pytest.mark.parametrize("message", ["disagreed with XLA", r"failed \(RuntimeError: no such instruction"])
def test_a_failed_trial_warns_and_gives_xlas_result(on_card, message):
    def kernel(program, leaves):
        if message.startswith("failed") and leaves[0].layout.shape != (16, 256):
            raise RuntimeError("no such instruction")
        return jax.tree.map(lambda x: jnp.roll(x, 1), xla.run(program, leaves))

    on_card(kernel)
    with pytest.warns(UserWarning, match=f"{message}.*plain XLA"):
        actual = train({"w": (16, 256)})
    chex.assert_trees_all_equal(actual, train({"w": (16, 256)}, implementation="xla"))


@needs.compiler
def test_the_real_kernel_passes(on_card):
    on_card(compiled.emulated())
    with warnings.catch_warnings(action="error"):
        train({"w": (32, 512)}, "bfloat16", bits=4, weight_rounding="kahan")


@needs.compiler
def test_a_wrong_shuffle_does_not_pass(on_card):
    def faulty(kernel):
        return re.sub(r"(shfl\.sync\.bfly\.b32[^;]*), 4,", r"\1, 2,", compiled.mosaic_ptx(kernel))

    on_card(compiled.emulated(faulty))
    with pytest.warns(UserWarning, match="On first use"):
        train({"w": (32, 512)})


@needs.gpu
@needs.pallas
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bits", [8, 4])
def test_the_default_passes_on_this_card(bits):
    _trial._fault.cache_clear()
    jax.clear_caches()
    train({"w": (1024, 512), "ragged": (33, 457)}, bits=bits)
    assert _trial._fault.cache_info().currsize == 2
