"""All that a launch is, but for its arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from ..blocks import Layout, Leaf, Program
from ._platforms import regroup


class Job(NamedTuple):
    """A program, and the leaves to run it on. Its operands and its outputs are flat lists, one leaf after another.

    Attributes:
        weights: The elements in all the leaves of the step, which is what temporaries on a mesh are kept small beside.
    """

    program: Program
    layouts: tuple[Layout, ...]
    implementation: str | None
    weights: int

    def leaves(self, operands: Sequence[jax.Array]) -> list[Leaf]:
        return list(map(Leaf, self.layouts, regroup(operands, len(self.layouts))))
