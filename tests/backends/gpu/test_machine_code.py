"""AdamW's kernel, compiled for each card with none present."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lowbit_optax as lowbit
from benchmarks import gpu_code, gpu_offline
from lowbit_optax.dispatch import _platforms
from tests import oracle
from tests.backends.gpu import compiled, needs, programs

pytestmark = needs.compiler

TIPPED = 0.05  # A last bit may tip a code, or a scale and with it one of the 32 blocks.


@functools.cache
def reference(dtype, bits):
    """Weights, a state with a history, and the CPU kernel's next step."""
    tx, params = lowbit.adamw(1e-3, bits=bits), oracle.normal({"w": (16, 256)}, dtype=jnp.dtype(dtype))
    _, history = oracle.train(tx, params, 3)
    for name, rows in (("mu", np.s_[::4]), ("nu", np.s_[1::4])):  # A pooled pair's kernel must see that.
        history = optax.tree.set(history, **{name: {"w": optax.tree.get(history, name)["w"].at[rows].set(0)}})
    return params, history, oracle.train(tx, params, 1, state=history, first=3)


@pytest.mark.parametrize(
    "architecture",
    [x if x == "sm_90" else pytest.param(x, marks=pytest.mark.slow) for x in gpu_code.ARCHITECTURES],
)
def test_adamw(architecture, monkeypatch):
    # Hopper has the tightest limit, so it takes the 16-bit weights too.
    cases = [case for case in gpu_code.CASES if case[0] == "float32" or architecture == "sm_90"]
    for (dtype, bits), figures in zip(cases, gpu_code.measure(architecture, cases), strict=True):
        assert f".target {architecture}" in figures.ptx
        assert figures.spilled_bytes == 0
        assert figures.temporary_bytes < 4096
        assert figures.large_launches == 1
        assert figures.instructions_per_element <= gpu_code.MOST_INSTRUCTIONS[architecture]

        # A kernel for whole tiles does not know how many there are, so the same PTX serves a smaller array.
        monkeypatch.setitem(_platforms._BACK_ENDS["cpu"], "pallas", compiled.emulated(lambda _, ptx=figures.ptx: ptx))
        params, history, expected = reference(dtype, bits)
        tx = lowbit.adamw(1e-3, bits=bits, implementation="pallas")
        actual = oracle.train(tx, params, 1, state=history, first=3)
        assert oracle.error(actual[0], expected[0], params) < 1e-3
        for x, y in zip(*map(jax.tree.leaves, (actual[1], expected[1])), strict=True):
            # A scale word may hold a float, whose last bits differ.
            assert np.mean(np.abs(oracle.flat(x) - oracle.flat(y)) > (8 if x.ndim and x.itemsize == 4 else 0)) < TIPPED


@needs.triton
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_triton_assembles(architecture):
    kernel = compiled.kernel_of(*programs.CASES["whole tiles"], narrow=True)
    code = gpu_offline.assemble(compiled.triton_ptx(kernel, architecture))
    assert code.spilled_bytes == 0
    assert any(name.startswith("LDG.E.128") for name in code.instructions)
