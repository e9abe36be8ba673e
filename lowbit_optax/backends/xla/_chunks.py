"""Plain XLA for a GPU, which takes a large leaf a piece at a time.

XLA keeps the decoded moments in memory between a block's reductions and their use: 13 bytes per weight for Adam.
In a loop it keeps only one piece's.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...blocks import Kind, Layout, Leaf, Port, Program
from ._run import run

_MOST_CHUNKS = 16
_LEAST_SIZE = 2**20  # With fewer elements to a chunk, a GPU waits for its launches.


def run_in_chunks(program: Program, leaves: Sequence[Leaf]) -> list[list[jax.Array]]:
    """As `run`."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes and not mesh.are_all_axes_manual:  # XLA has yet to split these, and would gather for a loop.
        return run(program, leaves)
    return [_run_leaf(program, leaf) for leaf in leaves]


def _run_leaf(program: Program, leaf: Leaf) -> list[jax.Array]:
    layout = leaf.layout
    columns = layout.columns if layout.tail else layout.block
    rows = layout.size // columns
    chunks = min(_MOST_CHUNKS, layout.size // _LEAST_SIZE, rows)
    if chunks < 2 or not program.blockwise:
        return run(program, [leaf])[0]

    def as_rows(port: Port, array: jax.Array) -> jax.Array:
        return array if port.kind == Kind.SCALAR else array.reshape(rows, -1)

    operands = list(map(as_rows, program.inputs, leaf.operands))
    sources = {output: source for source, output in program.aliases}
    targets = dict(program.aliases)

    def advance(first: jax.Array | int, count: int, outputs: list[jax.Array]) -> list[jax.Array]:
        piece = Layout((count, columns), 1, layout.block)
        current = [outputs[targets[i]] if i in targets else x for i, x in enumerate(operands)]
        inputs = [
            x if port.kind == Kind.SCALAR else lax.dynamic_slice_in_dim(x, first, count)
            for port, x in zip(program.inputs, current)
        ]
        if program.positional:
            row, block = (lax.broadcasted_iota(np.uint32, piece.scales_shape, axis) for axis in (0, 1))
            row += jnp.asarray(first, np.uint32)
            inputs.append(row * np.uint32(columns % 2**32) + block * np.uint32(layout.block))
        (results,) = run(program.given_starts() if program.positional else program, [Leaf(piece, inputs)])
        # Every read comes before any write, or XLA would copy the whole arrays.
        results = lax.optimization_barrier([x.reshape(count, -1) for x in results])
        return [lax.dynamic_update_slice_in_dim(whole, x, first, 0) for whole, x in zip(outputs, results)]

    outputs = [
        operands[sources[i]] if i in sources else as_rows(port, jnp.zeros(port.shape(layout), port.dtype))
        for i, port in enumerate(program.outputs)
    ]
    step, left = divmod(rows, chunks)
    outputs = lax.fori_loop(0, chunks, lambda i, outputs: advance(i * step, step, outputs), outputs)
    if left:
        outputs = advance(rows - left, left, outputs)
    return [x.reshape(port.shape(layout)) for port, x in zip(program.outputs, outputs)]
