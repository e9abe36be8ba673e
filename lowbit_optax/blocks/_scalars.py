"""Takes the work on scalars out of a program, where each of a GPU's threads would repeat it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from ._program import Kind, Op, Port, Program


def hoist_scalars(
    program: Program, operands: Sequence[Any], compute: Callable[[Op, list[Any]], Any]
) -> tuple[Program, list[Any]]:
    """The program and its operands, with `compute(op, args)` in place of what depends on just one scalar operand.

    Sums of two are left, so that leaves which differ in one scalar can share the work on the others.
    """
    sources: list[frozenset[int]] = []
    for op in program.ops:
        sources.append(
            frozenset([op.value]) if op.name == "input" else frozenset().union(*(sources[i] for i in op.args))
        )
    values: dict[int, Any] = {}
    for i, op in enumerate(program.ops):
        if op.kind == Kind.SCALAR and len(sources[i]) <= 1:
            values[i] = operands[op.value] if op.name == "input" else compute(op, [values[j] for j in op.args])
    outside = {i for i in values if sources[i]}
    read = {*program.results, *(j for i, op in enumerate(program.ops) if i not in outside for j in op.args)}

    ops: list[Op] = []
    inputs: list[tuple[Port, Any]] = []
    moved: dict[int, int] = {}
    ports: dict[int, int] = {}
    for i, op in enumerate(program.ops):
        if i in outside and i not in read:
            continue
        if i in outside:
            inputs.append((Port(op.kind, op.dtype), values[i]))
            op = Op("input", (), op.dtype, op.kind, len(inputs) - 1)
        elif op.name == "input":
            ports[op.value] = len(inputs)
            inputs.append((program.inputs[op.value], operands[op.value]))
            op = op._replace(value=ports[op.value])
        moved[i] = len(ops)
        ops.append(op._replace(args=tuple(moved[j] for j in op.args)))
    rest = dataclasses.replace(
        program,
        inputs=tuple(port for port, _ in inputs),
        ops=tuple(ops),
        results=tuple(moved[i] for i in program.results),
        aliases=tuple((ports[source], output) for source, output in program.aliases),
    )
    return rest, [operand for _, operand in inputs]
