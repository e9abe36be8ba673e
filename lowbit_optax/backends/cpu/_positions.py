"""Splits the dither's arithmetic on `start + lane` into a part for the block and a part that all blocks share."""

import dataclasses

import numpy as np

from ...blocks import Kind, Op, Program


def regrouped(program: Program) -> Program:
    """`(start + lane) * x` as `start * x + lane * x`, and likewise for a sum. Unsigned integers give the same bits."""
    ops: list[Op] = []

    def append(op: Op) -> int:
        ops.append(op)
        return len(ops) - 1

    moved: list[int] = []
    for old in program.ops:
        op = old._replace(args=tuple(moved[i] for i in old.args))
        if op.name in ("add", "mul") and op.dtype == np.uint32 and _is_split(ops, ops[op.args[0]]):
            (start, lane), x = ops[op.args[0]].args, op.args[1]
            if ops[x].kind == Kind.SCALAR:
                start = append(op._replace(args=(start, x), kind=Kind.BLOCK))
                lane = append(op._replace(args=(lane, x))) if op.name == "mul" else lane
                op = op._replace(name="add", args=(start, lane))
        moved.append(append(op))
    return dataclasses.replace(program, ops=tuple(ops), results=tuple(moved[i] for i in program.results))


def same_in_every_block(program: Program) -> list[int]:
    """The element operations that depend on nothing but the lane and scalars."""
    found: list[int] = []
    for i, op in enumerate(program.ops):
        varying = {j for j in op.args if program.ops[j].kind != Kind.SCALAR}
        if op.name == "lane" or (op.kind == Kind.ELEMENT and varying and varying.issubset(found)):
            found.append(i)
    return found


def _is_split(ops: list[Op], op: Op) -> bool:
    return op.name == "add" and [ops[i].kind for i in op.args] == [Kind.BLOCK, Kind.ELEMENT]
