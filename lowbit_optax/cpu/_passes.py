"""Splits a block program at its reductions, into the passes that a CPU makes over a block."""

from typing import NamedTuple

from ..blocks import REDUCTIONS, Kind, Program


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


def split(program: Program) -> list[Pass]:
    ops = program.ops
    rounds: list[int] = []
    is_read: list[bool] = []  # Values that come from the position alone cost less to compute again than to save.
    for op in ops:
        rounds.append(max((rounds[i] for i in op.args), default=0) + (op.name in REDUCTIONS))
        is_read.append(op.kind == Kind.ELEMENT and (op.name == "input" or any(is_read[i] for i in op.args)))

    passes: list[Pass] = []
    computed_by: dict[int, Pass] = {}
    for number in range(max(rounds) + 1):
        reductions = [i for i, op in enumerate(ops) if op.name in REDUCTIONS and rounds[i] == number + 1]
        outputs = [port for port, i in enumerate(program.results) if rounds[i] == number]
        wanted = {ops[i].args[0] for i in reductions} | {program.results[port] for port in outputs}
        if number == 0:  # An output may overwrite any input, so all are read in the first pass.
            wanted |= {i for i, op in enumerate(ops) if op.name == "input"}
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
        computed_by.update({i: current for i in current.per_element if is_read[i]})
        passes.append(current)
    return passes
