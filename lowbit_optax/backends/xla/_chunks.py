"""Plain XLA that takes a large leaf a piece at a time.

XLA keeps the decoded moments in memory between a block's reductions and their use: 13 to 16 bytes per weight for Adam.
In a loop it keeps only one piece's.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...blocks import MOST_PIECES, Kind, Layout, Leaf, Program, block_starts, in_pieces, run_lengths
from ._run import run_leaf

_LEAST_SIZE = 2**20  # With fewer elements to a piece, an accelerator waits for its launches.
_LEAST_ON_CPU = 2**16  # A CPU has none, and holds the temporaries of all the leaves at once.
_MOST_ON_CPU = 2 * MOST_PIECES  # It also holds the piece that waits to be written.
_MOST_GATHERED = 2**25  # elements, whose temporaries take about half a gigabyte


def run_in_chunks(program: Program, leaves: Sequence[Leaf], *, on_cpu: bool = False) -> list[list[jax.Array]]:
    """As `run`, for arrays that are one device's."""
    results = []
    for layout, operands in leaves:
        columns = layout.columns if layout.tail else layout.block
        flat = Layout((layout.size // columns, columns), 1, layout.block)
        outputs = _run_in_pieces(program, Leaf(flat, operands), 1, on_cpu)
        results.append([x.reshape(port.shape(layout)) for port, x in zip(program.outputs, outputs)])
    return results


def run_split(program: Program, leaves: Sequence[Leaf], devices: int, *, on_cpu: bool) -> list[list[jax.Array]]:
    """As `run`, for arrays that XLA has yet to split among this many devices, in a way that is not known."""
    if not program.blockwise:  # A block to each row needs no reshaping, so it suits any split.
        leaves = [Leaf(Layout(layout.shape, 1, layout.shape[-1]), operands) for layout, operands in leaves]
    return [_run_in_pieces(program, leaf, devices, on_cpu) for leaf in leaves]


def may_gather_much(program: Program, layout: Layout, devices: int) -> bool:
    """Whether some split through the blocks would have `run_split` put a great part of this leaf on each device."""
    ways = math.gcd(layout.columns, devices)
    kept = math.gcd(ways, layout.blocks_per_row)
    return program.blockwise and kept < ways and layout.size // kept // _cut(layout, devices).pieces > _MOST_GATHERED


class _Cut(NamedTuple):
    """Where `in_pieces` is to cut a leaf."""

    axis: int
    length: int
    pieces: int


def _cut(layout: Layout, devices: int, on_cpu: bool = False) -> _Cut:
    lengths = run_lengths(layout, devices)
    # Where a split cuts through blocks and the rows do not divide, XLA gathers each piece on this many devices.
    copies = devices // math.gcd(layout.rows, devices)
    most, least_size = (_MOST_ON_CPU, _LEAST_ON_CPU) if on_cpu else (MOST_PIECES, _LEAST_SIZE)
    pieces = min(most * copies, layout.size // least_size, max(lengths))
    return _Cut(lengths.index(max(lengths)), max(lengths), max(pieces, 1))


def _run_in_pieces(program: Program, leaf: Leaf, devices: int, on_cpu: bool) -> list[jax.Array]:
    layout, (axis, length, pieces) = leaf.layout, _cut(leaf.layout, devices, on_cpu)
    run_whole = _run_like_inputs if devices > 1 and program.blockwise else run_leaf
    if pieces == 1 or not program.blockwise:
        return run_whole(program, leaf)
    operands = [x.reshape(port.shape(layout)) for port, x in zip(program.inputs, leaf.operands)]
    if program.positional:
        program, operands = program.given_starts(), [*operands, block_starts(layout)]

    def run(piece: list[jax.Array]) -> list[jax.Array]:
        leading = next(x.shape[: -layout.axes] for port, x in zip(program.inputs, piece) if port.kind != Kind.SCALAR)
        return run_whole(program, Leaf(layout._replace(shape=leading + layout.shape[-layout.axes :]), piece))

    shapes = [port.shape(layout) for port in program.outputs]
    return in_pieces(run, program, operands, shapes, axis=axis, length=length, pieces=pieces, write_late=on_cpu)


def _run_like_inputs(program: Program, leaf: Leaf) -> list[jax.Array]:
    """As `run_leaf`, but where codes and weights are split differently, each new array is split as the old one is.

    XLA splits the result of a choice as its first array, even if that is never chosen.
    """
    scalars = [x for port, x in zip(program.inputs, leaf.operands) if port.kind == Kind.SCALAR]
    number = sum((x.astype(np.uint32) for x in scalars), jnp.uint32(0))
    never = number * number % 4 == 2  # XLA sees through a constant, even behind a barrier.
    pairs = zip((leaf.operands[i] for i in program.likes), run_leaf(program, leaf))
    return [lax.select(never, old.astype(new.dtype), new) if old.shape == new.shape else new for old, new in pairs]
