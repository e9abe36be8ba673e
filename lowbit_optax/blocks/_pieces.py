"""A loop that takes a program's arrays a piece at a time, so that only one piece's temporaries exist."""

import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ._layout import Layout
from ._program import ELEMENTWISE, REDUCTIONS, Kind, Op, Port, Program, identity

MOST_PIECES = 16


def run_lengths(layout: Layout, devices: int) -> list[int]:
    """For each leading axis, a `length` for `in_pieces`.

    Any even split of the axis gives each device whole runs of that length, so a piece has a share of every device's.
    """
    return [size // math.gcd(size, devices) for size in layout.leading] or [1]


def in_pieces(
    run: Callable[[list[jax.Array]], list[jax.Array]],
    program: Program,
    operands: Sequence[jax.Array],
    shapes: Sequence[tuple[int, ...]],
    *,
    axis: int,
    length: int,
    pieces: int,
    write_late: bool,
    folds: Mapping[int, str] | None = None,
) -> list[jax.Array]:
    """The outputs, of these `shapes`, that `run(operands)` would give. Aliased ones are written in place.

    Along `axis`, each array is one or more runs of `length`, and a piece has the same stretch of every run. An operand
    of length 1 there goes to every piece. An output has length 1 there if `folds` names its reduction over the pieces.

    XLA copies the whole arrays unless all of a piece is read before any is written. A barrier ensures that, except in
    plain XLA for a CPU. With `write_late` the loop does so itself, by writing each piece in its next round.
    """
    pieces = min(pieces, length)
    if pieces < 2:
        return run(list(operands))
    # What is left over takes a second copy of the code, so a few more pieces are cheaper.
    pieces = next((count for count in range(pieces, 2 * pieces) if length % count == 0), pieces)
    folds = folds or {}
    is_cut = [port.kind != Kind.SCALAR and x.shape[axis] > 1 for port, x in zip(program.inputs, operands)]
    targets = dict(program.aliases)
    sources = {output: source for source, output in program.aliases}

    def reshaped(array: jax.Array, axes: int, *sizes: int) -> jax.Array:
        return array.reshape(*array.shape[:axis], *sizes, *array.shape[axis + axes :])

    def compute(first: jax.Array | int, count: int, outputs: list[jax.Array]) -> list[jax.Array]:
        current = [outputs[targets[i]] if i in targets else x for i, x in enumerate(inputs)]
        piece = [
            reshaped(lax.dynamic_slice_in_dim(x, first, count, axis + 1), 2, -1) if cut else x
            for cut, x in zip(is_cut, current)
        ]
        return [x if i in folds else reshaped(x, 1, -1, count) for i, x in enumerate(run(piece))]

    def write(first: jax.Array | int, outputs: list[jax.Array], results: list[jax.Array]) -> list[jax.Array]:
        return [
            ELEMENTWISE[REDUCTIONS[folds[i]]](whole, x)
            if i in folds
            else lax.dynamic_update_slice_in_dim(whole, x, first, axis + 1)
            for i, (whole, x) in enumerate(zip(outputs, results))
        ]

    def blank(i: int, port: Port, shape: tuple[int, ...]) -> jax.Array:
        if i in folds:
            return jnp.full(shape, identity(Op(folds[i], (), port.dtype, port.kind)).item(), port.dtype)
        return inputs[sources[i]] if i in sources else reshaped(jnp.zeros(shape, port.dtype), 1, -1, length)

    def advance(first: jax.Array | int, count: int, outputs: list[jax.Array]) -> list[jax.Array]:
        return write(first, outputs, lax.optimization_barrier(compute(first, count, outputs)))

    def advance_late(i: jax.Array, carry: tuple[list[jax.Array], list[jax.Array]]) -> tuple[list[jax.Array], ...]:
        outputs = write(jnp.maximum(i - 1, 0) * step, *carry)
        return outputs, compute(i * step, step, outputs)

    inputs = [reshaped(x, 1, -1, length) if cut else x for cut, x in zip(is_cut, operands)]
    outputs = [blank(i, port, shape) for i, (port, shape) in enumerate(zip(program.outputs, shapes))]
    step, left = divmod(length, pieces)
    if write_late:
        unchanged = [x if i in folds else lax.slice_in_dim(x, 0, step, axis=axis + 1) for i, x in enumerate(outputs)]
        outputs = write((pieces - 1) * step, *lax.fori_loop(0, pieces, advance_late, (outputs, unchanged)))
    else:
        outputs = lax.fori_loop(0, pieces, lambda i, outputs: advance(i * step, step, outputs), outputs)
    if left:
        outputs = advance(length - left, left, outputs)
    return [x.reshape(shape) for x, shape in zip(outputs, shapes)]
