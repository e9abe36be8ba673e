"""Splits a block program at its reductions, into the passes that a CPU makes over a block."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...blocks import REDUCTIONS, Kind, Op, Program


class Pass(NamedTuple):
    """Operations, by position, from one round of reductions to the next.

    Attributes:
        per_block: What to compute once per block beforehand.
        restored: The element values that an earlier pass saved.
        per_element: What to compute for each element.
        saved: Those of them that a later pass needs.
        reductions: The reductions that the pass feeds.
        outputs: The output ports that the pass can fill.
    """

    per_block: list[int]
    restored: list[int]
    per_element: list[int]
    saved: set[int]
    reductions: list[int]
    outputs: list[int]


def _rounds(program: Program) -> list[int]:
    """For each operation, how many reductions in sequence it waits for."""
    rounds: list[int] = []
    for op in program.ops:
        rounds.append(max((rounds[i] for i in op.args), default=0) + (op.name in REDUCTIONS))
    return rounds


def products_to_fuse(program: Program) -> dict[int, int]:
    """The sums and differences to compute as fused multiply-adds, and the product that each takes in.

    Left to LLVM, the choice could differ between a full block and a short one, and so between two ways to shard.
    A sum that is an output stays apart, so that `step` gives the bits of `update` and then `apply_updates`.
    """
    ops, tabled = program.ops, _same_in_every_block(program)
    uses = collections.Counter([*(i for op in ops for i in op.args), *program.results])
    return {
        total: i
        for total, op in enumerate(ops)
        if op.name in ("add", "sub") and (op.kind, op.dtype) == (Kind.ELEMENT, np.float32)
        if total not in program.results
        for i in op.args
        if ops[i].name == "mul" and ops[i].kind == Kind.ELEMENT and uses[i] == 1 and i not in tabled
    }


def _same_in_every_block(program: Program) -> list[int]:
    """The element operations that depend on nothing but the lane and scalars."""
    found: list[int] = []
    for i, op in enumerate(program.ops):
        varying = {j for j in op.args if program.ops[j].kind != Kind.SCALAR}
        if op.name == "lane" or (op.kind == Kind.ELEMENT and varying and varying.issubset(found)):
            found.append(i)
    return found


def split(program: Program) -> list[Pass]:
    """The passes in order. The first is made only once, and saves what is the same in every block."""
    ops, rounds = program.ops, _rounds(program)
    passes = [Pass([], [], _same_in_every_block(program), set(), [], [])]
    computed_by = dict.fromkeys(passes[0].per_element, passes[0])
    has_written = False
    for number in range(max(rounds) + 1):
        reductions = [i for i, op in enumerate(ops) if op.name in REDUCTIONS and rounds[i] == number + 1]
        outputs = [port for port, i in enumerate(program.results) if rounds[i] == number]
        wanted = {ops[i].args[0] for i in reductions} | {program.results[port] for port in outputs}
        # An output may overwrite any input, so the first pass that writes elements reads them all.
        writes = not has_written and any(program.outputs[port].kind == Kind.ELEMENT for port in outputs)
        if writes:
            wanted |= {i for i, op in enumerate(ops) if op.name == "input"}
        has_written |= writes
        per_block = [i for i, op in enumerate(ops) if op.kind == Kind.BLOCK and rounds[i] == number]
        current = Pass(per_block, [], [], set(), reductions, outputs)
        for i in reversed(range(len(ops))):
            if i not in wanted or ops[i].kind != Kind.ELEMENT:
                continue
            if i in computed_by:
                computed_by[i].saved.add(i)
                current.restored.append(i)
            else:
                current.per_element.insert(0, i)
                wanted.update(ops[i].args)
        for i in current.per_element:
            if has_written if ops[i].name == "input" else _is_worth_saving(ops, ops[i]):
                computed_by[i] = current
        passes.append(current)
    return passes


def _is_worth_saving(ops: Sequence[Op], op: Op) -> bool:
    """Masks, widened inputs, and what is one step from a float's bits all take longer to save than to compute again."""
    sources = {ops[i].name for i in op.args}
    is_widened = op.name == "convert" and sources == {"input"}
    return not (op.dtype == np.bool_ or op.name == "bitcast" or is_widened or sources == {"bitcast", "const"})
