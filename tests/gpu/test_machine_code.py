"""AdamW's kernel, compiled for each card with none present."""

import jax.numpy as jnp
import pytest

import lowbit_optax as lowbit
from benchmarks import gpu_code, gpu_offline
from lowbit_optax import pallas
from tests import oracle
from tests.gpu import compiled, needs, programs
from tests.test_backends import assert_agrees

pytestmark = needs.compiler


@pytest.mark.parametrize("architecture", gpu_code.ARCHITECTURES)
def test_adamw(architecture, monkeypatch):
    # Ada's code is the longest, so it takes the 16-bit weights too.
    cases = [case for case in gpu_code.CASES if case[0] == "float32" or architecture == "sm_89"]
    for (dtype, bits), figures in zip(cases, gpu_code.measure(architecture, cases), strict=True):
        assert f".target {architecture}" in figures.ptx
        assert figures.spilled_bytes == 0
        assert figures.temporary_bytes < 4096
        assert figures.large_launches == 1
        assert figures.instructions_per_element <= gpu_code.MOST_INSTRUCTIONS

        # A kernel for whole tiles does not know how many there are, so the same PTX serves a smaller array.
        monkeypatch.setattr(pallas, "interpret", compiled.emulated(lambda _, ptx=figures.ptx: ptx))
        params = oracle.normal({"w": (16, 256)}, dtype=jnp.dtype(dtype))
        assert_agrees(lambda bits=bits, **options: lowbit.adamw(1e-3, bits=bits, **options), "pallas", params)


@needs.triton
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_triton_assembles(architecture):
    kernel = compiled.kernel_of(*programs.CASES["whole tiles"], narrow=True)
    code = gpu_offline.assemble(compiled.triton_ptx(kernel, architecture))
    assert code.spilled_bytes == 0
    assert any(name.startswith("LDG.E.128") for name in code.instructions)
