"""Evaluates a block program on whole arrays."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...blocks import REDUCTIONS, Kind, Leaf, Port, Program, apply, block_starts


def run(program: Program, leaves: Sequence[Leaf]) -> list[list[jax.Array]]:
    """Returns each leaf's outputs, in the shapes that the ports name."""
    return [run_leaf(program, leaf) for leaf in leaves]


def run_leaf(program: Program, leaf: Leaf) -> list[jax.Array]:
    """One leaf's outputs. The axes before its rows stay apart, so XLA can split the work along any of them."""
    layout = leaf.layout
    whole = layout.columns // layout.block
    spans = [(0, whole, layout.block), (whole, 1, layout.tail)]
    pieces = [_run_span(program, leaf, *span) for span in spans if span[1] and span[2]]
    return [jnp.concatenate(parts, -1).reshape(port.shape(layout)) for port, *parts in zip(program.outputs, *pieces)]


def run_blocks(program: Program, leaf: Leaf, first: int, count: int, length: int) -> list[jax.Array]:
    """Runs `count` blocks of every row, from block `first` on, each `length` long. Outputs have shape (rows, -1)."""
    return [x.reshape(leaf.layout.rows, -1) for x in _run_span(program, leaf, first, count, length)]


def _run_span(program: Program, leaf: Leaf, first: int, count: int, length: int) -> list[jax.Array]:
    layout, leading = leaf.layout, leaf.layout.leading
    shapes = {Kind.SCALAR: (), Kind.BLOCK: (*leading, count), Kind.ELEMENT: (*leading, count, length)}

    def read(port: Port, array: jax.Array) -> jax.Array:
        if port.kind == Kind.SCALAR:
            return array.reshape(())
        array = array.reshape(*leading, -1)
        if port.kind == Kind.BLOCK:
            return array[..., first : first + count]
        begin, width = first * layout.block // port.per_byte, -(-length // port.per_byte)
        array = array[..., begin : begin + count * width].reshape(*leading, count, width)
        return _unpack(array, port.per_byte)[..., :length]

    def widen(x: jax.Array, kind: Kind) -> jax.Array:
        return lax.broadcast_in_dim(x, shapes[kind], range(x.ndim))

    values: list[jax.Array] = []
    for op in program.ops:
        args = [values[i] for i in op.args]
        if op.name == "input":
            value = read(program.inputs[op.value], leaf.operands[op.value])
        elif op.name == "const":
            value = jnp.asarray(op.constant)
        elif op.name == "start":
            value = read(Port(op.kind, op.dtype), block_starts(layout))
        elif op.name == "lane":
            value = lax.broadcasted_iota(np.uint32, shapes[op.kind], len(leading) + 1)
        elif op.name in REDUCTIONS:
            value = getattr(lax, op.name)(widen(args[0], Kind.ELEMENT), (len(leading) + 1,))
        else:
            value = apply(op, [widen(x, op.kind) for x in args])
            if op.name == "convert" and args[0].dtype in (jnp.bfloat16, np.float16):
                # On a GPU, XLA drops a conversion to 16 bits that another undoes, and the rounding with it.
                value = lax.reduce_precision(value, 8, jnp.finfo(args[0].dtype).nmant)
        values.append(value)
    return [
        _pack(widen(values[i], port.kind), port.per_byte).reshape(*leading, -1)
        for port, i in zip(program.outputs, program.results)
    ]


def _unpack(packed: jax.Array, per_byte: int) -> jax.Array:
    if per_byte == 1:
        return packed
    bits = 8 // per_byte
    return jnp.concatenate([(packed >> (bits * part)) & (2**bits - 1) for part in range(per_byte)], -1)


def _pack(codes: jax.Array, per_byte: int) -> jax.Array:
    if per_byte == 1:
        return codes
    parts = jnp.split(jnp.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % per_byte)]), per_byte, -1)
    return sum((part << (8 // per_byte * i) for i, part in enumerate(parts[1:], 1)), parts[0])
