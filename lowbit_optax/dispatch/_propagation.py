"""Tells XLA how to split a launch's outputs on Auto mesh axes.

Codes, scales and the other arrays may each be split their own way, so each family's outputs follow its own inputs.
"""

import itertools
from collections.abc import Sequence

from ..blocks import Kind, Port, Program
from ._job import Job


def _family(program: Program, port: Port) -> str:
    if not (program.blockwise and port.is_coded):
        return "plain"
    return "scales" if port.kind == Kind.BLOCK else "codes"


def _model(program: Program) -> int:
    """The input that is most likely to be split as the parameter is."""
    elements = [i for i, port in enumerate(program.inputs) if port.kind == Kind.ELEMENT]
    return min(elements, key=lambda i: _family(program, program.inputs[i]) != "plain")


def sharding_rule(job: Job) -> tuple[str, list[int]]:
    """What tells XLA how to split the outputs, and the positions of the operands that it takes again as hints.

    A hint is the last member of a family. It splits a state that arrives whole, and yields to one that does not.
    """
    program, layouts = job.program, job.layouts

    def factors(leaf: int, family: str, shape: tuple[int, ...]) -> list[str]:
        return [f"{family}{leaf}_{axis}_{size}" for axis, size in enumerate(shape)]

    def side(ports: Sequence[Port]) -> list[list[str]]:
        return [
            factors(i, _family(program, port), port.shape(layout)) for i, layout in enumerate(layouts) for port in ports
        ]

    families = sorted({_family(program, port) for port in program.outputs})
    model = _model(program)
    hints, positions = [], []
    for (leaf, layout), name in itertools.product(enumerate(layouts), families):
        shape = program.inputs[model].shape(layout)
        # XLA lets the larger array win, so along the rows a hint must keep clear of those that are smaller than it.
        shared = len(layout.leading) if name == "scales" or (name == "codes" and program.parts > 1) else len(shape)
        hints.append(factors(leaf, name, shape)[:shared] + factors(leaf, f"{name}_hint", shape)[shared:])
        positions.append(leaf * len(program.inputs) + model)
    sides = side(program.inputs) + hints, side(program.outputs)
    return " -> ".join(", ".join(map(" ".join, arrays)) for arrays in sides), positions
