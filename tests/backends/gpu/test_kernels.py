"""Each kernel against the reference, bit for bit, on programs whose arithmetic is exact."""

import functools
import re

import jax
import numpy as np
import pytest

from lowbit_optax import pallas
from lowbit_optax.backends import triton, xla
from lowbit_optax.backends.xla import _chunks
from lowbit_optax.blocks import Kind, Layout, Leaf
from tests.backends.gpu import compiled, emulator, needs, programs
from tests.backends.gpu.programs import CASES


@functools.cache
def expected(case):
    return programs.call(xla.run, *CASES[case])


def assert_same(actual, reference):
    jax.tree.map(
        lambda x, y: np.testing.assert_array_equal(x.astype(float), y.astype(float), strict=True), actual, reference
    )
    assert jax.tree.map(lambda x: x.dtype, actual) == jax.tree.map(lambda x: x.dtype, reference)


@needs.gpu
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "back_end", [pytest.param(pallas, marks=needs.pallas), pytest.param(triton, marks=needs.triton)]
)
def test_on_the_gpu(back_end, case):
    # The reference runs on the CPU, whose square roots are exact.
    with jax.default_device("cpu"):
        reference = expected(case)
    assert_same(programs.call(back_end.run, *CASES[case]), reference)


@needs.pallas
@needs.no_gpu
@pytest.mark.parametrize("case", ["a short last tile", "two threads to a byte", "many leaves", "the least block"])
def test_mosaic_interpreted(case, no_races):
    assert_same(programs.call(pallas.interpret, *CASES[case]), expected(case))


@needs.pallas
@needs.no_gpu
def test_the_interpreter_sees_tiles_that_overlap(monkeypatch, capsys):
    from lowbit_optax.pallas._spans import Spans

    span = Spans._span
    monkeypatch.setattr(Spans, "_span", lambda self, buffer, stride, number: span(self, buffer, stride, number * 0))
    program = programs.addressing(16, ())
    try:
        programs.call(pallas.interpret, program, programs.leaves(program, (64, 16)))
    except jax.errors.JaxRuntimeError as error:  # jax 0.12 raises what 0.11 prints.
        print(error)
    assert "RACE DETECTED" in capsys.readouterr().out


@needs.triton
@needs.no_gpu
@pytest.mark.parametrize("case", CASES)
def test_triton_interpreted(case):
    assert_same(programs.call(triton.interpret, *CASES[case]), expected(case))


@needs.pallas
@needs.no_gpu
@pytest.mark.parametrize("case", ["every operation", "short blocks", "the least block"])
def test_tpu_interpreted_and_lowered(case):
    program, leaves = CASES[case]
    # The interpreter's reductions are XLA's, which at this size may pass over a NaN.
    leaves = jax.tree.map(lambda x: np.where(x == x, x, x.dtype.type(0)) if isinstance(x, np.ndarray) else x, leaves)
    interpreted = programs.call(functools.partial(pallas.run_tpu, interpret=True), program, leaves)
    assert_same(interpreted, programs.call(xla.run, program, leaves))
    function, operands = programs.jit(pallas.run_tpu, program, leaves)
    assert "tpu_custom_call" in function.trace(operands).lower(lowering_platforms=("tpu",)).as_text()


@needs.compiler
@pytest.mark.parametrize("case", CASES)
def test_mosaic_emulated(case):
    assert_same(compiled.emulated()(*CASES[case]), expected(case))


@needs.compiler
@needs.triton
@pytest.mark.parametrize("case", CASES)
def test_triton_emulated(case):
    assert_same(compiled.emulated(compiled.triton_ptx, is_triton=True)(*CASES[case]), expected(case))


@needs.compiler
@pytest.mark.parametrize("is_triton", [False, pytest.param(True, marks=needs.triton)])
def test_past_32_bit_offsets(is_triton):
    """Emulates the last tiles of 13 billion elements, where even the codes and the gaps are past 2**32."""
    program, skipped, rows = programs.addressing(128, (2,)), 96 * 2**20, 21
    (end,) = programs.leaves(program, (rows, 136))
    kernel = compiled.kernel_of(program, [Leaf(Layout((skipped + rows, 136), 1, 128), [])], is_triton)
    buffers = [operand.flatten() for operand in end.operands] + [np.zeros(2 * rows, np.float32)]
    origins = [buffer.type.size - array.size for buffer, array in zip(kernel.buffers, buffers)]
    order = compiled.parameters(kernel, is_triton)
    ptx = compiled.triton_ptx(kernel) if is_triton else compiled.mosaic_ptx(kernel)
    tiles = range(2 * skipped // kernel.tile.blocks, kernel.tiles)
    emulator.emulate(ptx, [buffers[i] for i in order], tiles, [origins[i] for i in order])

    # The program adds its scalar to each position, which stands in for the rows before.
    shift = np.uint32(skipped * 136 % 2**32)
    operands = [np.add(x, shift) if port.kind == Kind.SCALAR else x for port, x in zip(program.inputs, end.operands)]
    (reference,) = programs.call(xla.run, program, [Leaf(end.layout, operands)])
    assert_same([buffers[i] for i in kernel.results], [x.ravel() for x in reference])


@needs.compiler
@pytest.mark.parametrize(
    ("case", "pattern", "replacement", "message"),
    [
        ("whole tiles", r"(shfl\.sync\.bfly\.b32[^;]*), 4,", r"\1, 8,", "different values"),
        ("whole tiles", r"bar\.sync[^;]*;", "", "threads race"),
        ("whole tiles", r"%ctaid\.x", "0", "tiles race"),
        ("whole tiles", r"(ld\.global\.v4[^;]*)\]", r"\1+4]", "misaligned"),
        ("a short last tile", r"@%p\d+ st\.", "st.", "out of bounds"),
    ],
)
def test_the_emulator_finds_planted_faults(case, pattern, replacement, message):
    run = compiled.emulated(lambda kernel: re.sub(pattern, replacement, compiled.mosaic_ptx(kernel)))
    with pytest.raises(AssertionError, match=message):
        assert_same(run(*CASES[case]), expected(case))


@pytest.mark.parametrize("case", ["a short last tile", "odd rows"])
def test_xla_in_chunks(case, monkeypatch):
    monkeypatch.setattr(_chunks, "_LEAST_SIZE", 700)
    function, operands = programs.jit(xla.run_in_chunks, *CASES[case])
    assert "stablehlo.while" in function.lower(operands).as_text()
    assert_same(jax.device_get(function(operands)), expected(case))
