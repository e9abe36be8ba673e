"""Checks every element that a kernel gives, on a small sample, against what rounding errors could make of it.

A GPU fuses multiplies, and approximates roots and quotients. That moves a float by a few last bits, which now and then
tips a code or a whole block's scale. So the reference runs many times with larger errors of its own. An element that
they never move must match exactly, and any other must be near the range that they give it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..blocks import TRANSCENDENTAL, Kind, Layout, Leaf, Op, Port, Program

Runner = Callable[[Program, Sequence[Leaf]], Sequence[Sequence[jax.Array | np.ndarray]]]

_INEXACT = {"add", "sub", "mul", "div", "sqrt", "rsqrt", "reduce_sum", *TRANSCENDENTAL}
_ERROR = 2.0**-19  # Eight times a GPU's greatest.
_RUNS = 64
_F32 = np.dtype(np.float32)


class KernelError(RuntimeError):
    """A kernel could not be built, or gave a wrong result."""


def check_agreement(name: str, kernel: Runner, reference: Runner, program: Program, layouts: Sequence[Layout]) -> None:
    """Raises KernelError unless `kernel`, which takes and gives NumPy arrays, agrees with the JAX `reference`.

    Nothing takes the kernel's place. Processes decide alone, and replicas on two back ends would drift apart.
    """
    random = np.random.default_rng(0)
    rough = _with_errors(program)
    count = len(rough.inputs) - len(program.inputs)
    run = jax.jit(lambda arrays, errors: reference(rough, [Leaf(at, [*x, *errors]) for at, x in zip(layouts, arrays)]))
    operands: Any = [[_sample(port, layout, random) for port in program.inputs] for layout in layouts]
    for inputs in operands[1:]:
        inputs[:] = [first if port.shared else x for port, first, x in zip(program.inputs, operands[0], inputs)]
    # Random words are not valid codes and scales. One step from zero makes some that are.
    for inputs, outputs in zip(operands, jax.device_get(run(operands, np.zeros(count, _F32)))):
        for source, output in program.aliases:
            if jnp.issubdtype(inputs[source].dtype, np.integer):
                inputs[source] = outputs[output]
    errors = random.uniform(-_ERROR, _ERROR, (_RUNS, count)).astype(_F32)
    errors[0] = 0
    placed = jax.device_put(operands)
    runs = jax.device_get([jax.tree.leaves(run(placed, row)) for row in errors])

    advice = "implementation='xla' trains without it. Give that to every process, and please report this."
    try:
        results = jax.tree.leaves(kernel(program, list(map(Leaf, layouts, operands))))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise KernelError(f"On first use, {name} failed ({type(error).__name__}: {error}). {advice}") from error
    if wrong := sum(_count_wrong(actual, np.stack(expected)) for actual, *expected in zip(results, *runs, strict=True)):
        raise KernelError(f"On first use, {name} got {wrong} of its sample's values wrong. {advice}")


def is_out_of_memory(error: Exception) -> bool:
    """JAX has no class for it."""
    return any(sign in str(error).lower() for sign in ("resource_exhausted", "out of memory", "out_of_memory"))


def _with_errors(program: Program) -> Program:
    """The program with one more input for each inexact operation, which is that operation's relative error."""
    inputs = list(program.inputs)
    ops: list[Op] = []
    moved: list[int] = []

    def add(name: str, args: Sequence[int], kind: Kind, value: int | None = None) -> int:
        ops.append(Op(name, tuple(args), _F32, kind, value))
        return len(ops) - 1

    for op in program.ops:
        op = op._replace(args=tuple(moved[i] for i in op.args))
        ops.append(op)
        result = len(ops) - 1
        if op.name in _INEXACT and op.dtype == _F32 and not _rounds_to_whole(op, ops):
            inputs.append(Port(Kind.SCALAR, _F32))
            error = add("input", [], Kind.SCALAR, len(inputs) - 1)
            size = result
            if op.name == "reduce_sum":  # Its terms may cancel, and its error does not.
                size = add(op.name, [add("abs", op.args, ops[op.args[0]].kind)], op.kind)
            result = add("add", [result, add("mul", [size, error], op.kind)], op.kind)
        moved.append(result)
    results = tuple(moved[i] for i in program.results)
    return dataclasses.replace(program, inputs=tuple(inputs), ops=tuple(ops), results=results, aliases=())


def _rounds_to_whole(op: Op, ops: Sequence[Op]) -> bool:
    """Every device does that exactly, and an error in proportion to such a sum would hide any wrong code."""
    return op.name == "add" and any(ops[i].name == "const" and 2**23 <= ops[i].constant.item() < 2**24 for i in op.args)


def _sample(port: Port, layout: Layout, random: np.random.Generator) -> np.ndarray:
    shape = port.shape(layout)
    if not jnp.issubdtype(port.dtype, np.floating):
        return np.full(shape, port.kind == Kind.SCALAR, port.dtype)
    values = random.uniform(0.25, 0.75, shape)
    if port.kind == Kind.ELEMENT:  # Every other row stays positive, for the sake of what is under a root.
        values[::2] = random.uniform(-1, 1, values[::2].shape)
    return np.asarray(values, port.dtype)


def _count_wrong(actual: np.ndarray, runs: np.ndarray) -> int:
    actual, runs = np.asarray(actual).astype(np.float64), runs.astype(np.float64)
    low, high = np.fmin.reduce(runs), np.fmax.reduce(runs)
    with np.errstate(invalid="ignore"):
        is_near = (2 * low - high <= actual) & (actual <= 2 * high - low)
    is_seen = ((actual == runs) | (np.isnan(actual) & np.isnan(runs))).any(0)
    return int(np.count_nonzero(~(is_near | is_seen)))
