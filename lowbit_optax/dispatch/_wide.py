"""A launch whose operands are yet to be broadcast, or whose results are to be reduced along some axes.

Where the kernel cannot do that itself, XLA would hold them whole in float32. So this takes a piece at a time.
"""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from ..blocks import Kind, Layout, Leaf, Port, Program, block_starts, in_pieces, run_lengths
from ._launch import launch
from ._meshes import may_be_split, without_explicit_axes

_MOST_PIECES = 32
_LEAST_SIZE = 2**18


def launch_wide(
    program: Program,
    leaf: Leaf,
    wanted: Sequence[ShapedArray],
    reductions: Mapping[int, tuple[str, tuple[int, ...]]],
    implementation: str | None,
    after: Sequence[jax.Array],
) -> list[jax.Array]:
    """The outputs, of the `wanted` types. `reductions` has the name and the axes of those that are yet to be made."""
    layout = leaf.layout
    pairs = zip(program.inputs, leaf.operands)
    around = [port for port, x in pairs if jnp.size(x) < math.prod(port.shape(layout))]
    around += [program.outputs[number] for number in reductions]
    needs_room = any(port.kind == Kind.ELEMENT and not port.rows for port in around)
    devices = jax.device_count() if may_be_split(leaf.operands) else 1
    lengths = run_lengths(layout, devices)
    pieces = min(_MOST_PIECES, layout.size // _LEAST_SIZE, max(lengths)) if needs_room else 1
    axis = next(i for i, length in enumerate(lengths) if length >= pieces)
    if pieces > 1 and program.positional:
        program, leaf = program.given_starts(), Leaf(layout, [*leaf.operands, block_starts(layout)])

    def reduced(number: int, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(1 if number in reductions and i in reductions[number][1] else n for i, n in enumerate(shape))

    def run(operands: list[jax.Array]) -> list[jax.Array]:
        size = max(x.shape[axis] for x in operands if x.ndim)
        part = layout._replace(shape=(*layout.shape[:axis], size, *layout.shape[axis + 1 :])) if pieces > 1 else layout
        filled = [jnp.broadcast_to(x, port.shape(part)) for port, x in zip(program.inputs, operands)]
        types = [ShapedArray(port.shape(part), port.dtype) for port in program.outputs]
        (outputs,) = launch(program, [Leaf(part, filled)], [types], implementation, after)
        for number, (name, axes) in reductions.items():
            outputs[number] = jnp.expand_dims(getattr(lax, name)(outputs[number], axes), axes)
        return outputs

    def run_all(operands: list[jax.Array]) -> list[jax.Array]:
        shaped = [_shaped(port, layout, x) for port, x in zip(program.inputs, operands)]
        shapes = [
            reduced(i, layout.shape if i in reductions else port.shape(layout))
            for i, port in enumerate(program.outputs)
        ]
        folds = {number: name for number, (name, axes) in reductions.items() if axis in axes}
        outputs = in_pieces(
            run, program, shaped, shapes, axis=axis, length=lengths[axis], pieces=pieces, write_late=True, folds=folds
        )
        return [x.reshape(aval.shape) for x, aval in zip(outputs, wanted)]

    return without_explicit_axes(run_all, list(leaf.operands), [aval.sharding.spec for aval in wanted])


def _shaped(port: Port, layout: Layout, array: jax.Array) -> jax.Array:
    shape = port.shape(layout)
    return jnp.reshape(array, shape) if jnp.size(array) == math.prod(shape) else array
