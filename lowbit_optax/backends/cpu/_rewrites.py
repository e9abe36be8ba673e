"""Patterns of operations that a CPU has less work for. Each gives the same bits as what it replaces."""

import dataclasses

import numpy as np

from ...blocks import Kind, Op, Program


def rewritten(program: Program) -> Program:
    """The program with each pattern replaced. What that leaves unused stays, and no pass computes it."""
    ops: list[Op] = []
    moved: list[int] = []
    for old in program.ops:
        op = old._replace(args=tuple(moved[i] for i in old.args))
        moved.append(_append(ops, _regrouped(ops, op) or _reduced_as_bytes(ops, op) or op))
    return dataclasses.replace(program, ops=tuple(ops), results=tuple(moved[i] for i in program.results))


def _regrouped(ops: list[Op], op: Op) -> Op | None:
    """The dither's `(start + lane) * x` as `start * x + lane * x`, and a sum likewise. Blocks share the last term."""
    if op.name not in ("add", "mul") or op.dtype != np.uint32:
        return None
    position, x = ops[op.args[0]], op.args[1]
    if position.name != "add" or [ops[i].kind for i in (*position.args, x)] != [Kind.BLOCK, Kind.ELEMENT, Kind.SCALAR]:
        return None
    start, lane = position.args
    start = _append(ops, op._replace(args=(start, x), kind=Kind.BLOCK))
    lane = _append(ops, op._replace(args=(lane, x))) if op.name == "mul" else lane
    return op._replace(name="add", args=(start, lane))


def _reduced_as_bytes(ops: list[Op], op: Op) -> Op | None:
    """The greatest of `min(byte, x)` from the greatest byte, since a register holds four times as many of those."""
    if op.name != "reduce_max" or (capped := ops[op.args[0]]).name != "min":
        return None
    widened, x = ops[capped.args[0]], capped.args[1]
    if widened.name != "convert" or ops[widened.args[0]].dtype != np.uint8 or ops[x].kind != Kind.SCALAR:
        return None
    greatest = _append(ops, op._replace(args=widened.args, dtype=np.dtype(np.uint8)))
    return capped._replace(args=(_append(ops, widened._replace(args=(greatest,), kind=Kind.BLOCK)), x), kind=Kind.BLOCK)


def _append(ops: list[Op], op: Op) -> int:
    ops.append(op)
    return len(ops) - 1
