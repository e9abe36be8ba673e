"""The first-use check, with an interpreter or the emulator standing in for the card."""

import re
import warnings

import jax
import jax.numpy as jnp
import pytest

import lowbit_optax as lowbit
from lowbit_optax import pallas
from lowbit_optax.backends import KernelError, xla
from lowbit_optax.dispatch import _platforms
from lowbit_optax.pallas import _run, _trial
from tests import oracle
from tests.backends.gpu import compiled, needs


@pytest.fixture
def on_card(monkeypatch):
    """Makes the CPU's default go through the trial, with a given kernel. Returns the list of the kernel's calls."""

    def install(kernel):
        calls = []
        monkeypatch.setitem(_platforms._BACK_ENDS["cpu"], None, pallas.run_checked)
        monkeypatch.setattr(_trial, "_is_present", lambda device: True)
        monkeypatch.setattr(_run, "check_support", lambda: None)
        monkeypatch.setattr(_run, "run", lambda program, leaves: calls.append(leaves) or kernel(program, leaves))
        return calls

    _trial._try_once.cache_clear()
    jax.clear_caches()
    yield install
    _trial._try_once.cache_clear()
    jax.clear_caches()


def train(shapes, dtype="float32", **options):
    return oracle.train(lowbit.adamw(0.1, **options), oracle.normal(shapes, dtype=jnp.dtype(dtype)), 1)[0]


@needs.no_gpu
def test_a_kernel_is_tried_once_for_all_shapes(on_card):
    calls = on_card(xla.run)
    with warnings.catch_warnings(action="error"):
        train({"a": (512, 512), "b": (256, 1024)})
    assert sorted(leaves[0].layout.shape for leaves in calls) == [(16, 256), (256, 1024), (512, 512)]


def changed(dtype, change):
    """A kernel that changes the last element of its first output of this type."""

    def kernel(program, leaves):
        outputs = xla.run(program, leaves)
        number = [port.dtype for port in program.outputs].index(dtype)
        x = outputs[-1][number]
        outputs[-1][number] = x.at[-1, -1].set(change(x[-1, -1]))
        return outputs

    return kernel


def failing(message):
    def kernel(program, leaves):
        raise RuntimeError(message)

    return kernel


FAULTS = {
    "a weight is a little off": (changed("float32", lambda x: x + 1e-4), "got 1 of"),
    "a weight is NaN": (changed("float32", lambda x: x * jnp.nan), "got 1 of"),
    "a code is one off": (changed("uint8", lambda x: x ^ 1), "got 1 of"),
    "it does not build": (failing("no such instruction"), r"failed \(RuntimeError: no such instruction"),
}


@needs.no_gpu
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_trial_raises_so_that_no_replica_goes_its_own_way(on_card, fault):
    kernel, message = FAULTS[fault]
    on_card(kernel)
    with pytest.raises(KernelError, match=f"{message}.*implementation='xla'"):
        train({"w": (16, 257)})


@needs.no_gpu
def test_a_lack_of_memory_is_not_held_against_the_kernel(on_card):
    on_card(failing("RESOURCE_EXHAUSTED: Out of memory"))
    with pytest.raises(RuntimeError, match=r"^RESOURCE_EXHAUSTED"):
        train({"w": (32, 256)})
    calls = on_card(xla.run)
    train({"w": (32, 256)})
    assert len(calls) == 2


@needs.compiler
def test_the_real_kernel_passes(on_card):
    on_card(compiled.emulated())
    with warnings.catch_warnings(action="error"):
        train({"w": (32, 512)}, "bfloat16", bits=4, weight_rounding="kahan")


@needs.compiler
@pytest.mark.slow
def test_the_real_kernel_for_ragged_leaves_passes(on_card):
    on_card(compiled.emulated())
    with warnings.catch_warnings(action="error"):
        train({"a": (32, 200), "b": (40, 136)}, "bfloat16")


@needs.compiler
def test_a_wrong_shuffle_does_not_pass(on_card):
    def faulty(kernel):
        return re.sub(r"(shfl\.sync\.bfly\.b32[^;]*), 4,", r"\1, 2,", compiled.mosaic_ptx(kernel))

    on_card(compiled.emulated(faulty))
    with pytest.raises(KernelError, match="On first use"):
        train({"w": (32, 512)})


@needs.gpu
@needs.pallas
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bits", [8, 4])
def test_the_default_passes_on_this_card(bits):
    _trial._try_once.cache_clear()
    jax.clear_caches()
    train({"w": (1024, 512), "ragged": (33, 457)}, bits=bits)
    assert _trial._try_once.cache_info().currsize == 2
