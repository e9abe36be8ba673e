"""A block program as a Pallas TPU kernel. It takes the whole blocks, one to a row, and XLA takes the short ones."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ..backends import xla
from ..blocks import REDUCTIONS, Kind, Layout, Leaf, Port, Program, apply

_BLOCKS = 256  # To a grid step. Their scales lie along the 128 lanes, where they need no padding.


def run(program: Program, leaf: Leaf, interpret: bool) -> list[jax.Array]:
    """The leaf's outputs, in the shapes that the ports name."""
    layout = leaf.layout
    whole = layout.columns // layout.block
    pieces = [_run_whole(program, leaf, whole, interpret)] if whole else []
    if layout.tail:
        pieces.append(xla.run_blocks(program, leaf, whole, 1, layout.tail))
    return [jnp.concatenate(parts, 1).reshape(port.shape(layout)) for port, *parts in zip(program.outputs, *pieces)]


def _run_whole(program: Program, leaf: Leaf, whole: int, interpret: bool) -> list[jax.Array]:
    layout, operands = leaf.layout, list(leaf.operands)
    count = layout.rows * whole
    if program.positional:
        program, operands = program.given_starts(), [*operands, _starts(layout)]

    def shape(port: Port) -> tuple[int, int]:
        return (count, layout.block // port.per_byte) if port.kind == Kind.ELEMENT else (1, count)

    def spec(port: Port) -> pl.BlockSpec:
        if port.kind == Kind.SCALAR:
            return pl.BlockSpec(memory_space=pltpu.SMEM)
        if port.kind == Kind.BLOCK:
            return pl.BlockSpec((1, _BLOCKS), lambda step: (np.int32(0), step))
        return pl.BlockSpec((_BLOCKS, shape(port)[1]), lambda step: (step, np.int32(0)))

    def cut(port: Port, array: jax.Array) -> jax.Array:
        array = array.astype(_stored(port))
        if port.kind == Kind.SCALAR:
            return array.reshape(1)
        width = shape(port)[1] if port.kind == Kind.ELEMENT else 1
        return array.reshape(layout.rows, -1)[:, : whole * width].reshape(shape(port))

    outputs = pl.pallas_call(
        functools.partial(_body, program),
        out_shape=[jax.ShapeDtypeStruct(shape(port), _stored(port)) for port in program.outputs],
        grid=(pl.cdiv(count, _BLOCKS),),
        in_specs=list(map(spec, program.inputs)),
        out_specs=list(map(spec, program.outputs)),
        input_output_aliases=dict(program.aliases),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        interpret=interpret,
        name="lowbit_optax",
    )(*map(cut, program.inputs, operands))
    return [x.astype(port.dtype).reshape(layout.rows, -1) for port, x in zip(program.outputs, outputs)]


def _starts(layout: Layout) -> jax.Array:
    row, block = (lax.broadcasted_iota(np.uint32, (layout.rows, layout.blocks_per_row), axis) for axis in (0, 1))
    return row * np.uint32(layout.columns % 2**32) + block * np.uint32(layout.block)


def _stored(port: Port) -> np.dtype:
    """The type in which a port crosses into the kernel. A TPU loads no bool or float16, and only 32-bit scalars."""
    if port.dtype in (bool, np.float16) or (port.kind != Kind.ELEMENT and port.dtype.itemsize < 4):
        return np.dtype(np.float32)
    return port.dtype


def _reduce(name: str, x: jax.Array) -> jax.Array:
    if x.dtype != np.uint32:
        return getattr(lax, name)(x, (1,))
    # A TPU reduces only signed integers. With the top bit flipped, they are in the same order.
    flip = np.uint32(0 if name == "reduce_sum" else 2**31)
    return lax.bitcast_convert_type(_reduce(name, lax.bitcast_convert_type(x ^ flip, np.int32)), np.uint32) ^ flip


def _body(program: Program, *refs: Any) -> None:
    shapes = {Kind.BLOCK: (_BLOCKS, 1), Kind.ELEMENT: (_BLOCKS, program.block)}

    def widen(x: jax.Array, kind: Kind) -> jax.Array:
        return jnp.broadcast_to(x, shapes[max(kind, Kind.BLOCK)])

    def read(port: Port, ref: Any) -> jax.Array:
        if port.kind != Kind.ELEMENT:
            return widen(ref[0] if port.kind == Kind.SCALAR else ref[...].T, port.kind).astype(port.dtype)
        if port.per_byte == 1:
            return ref[...].astype(port.dtype)
        bits, packed = 8 // port.per_byte, ref[...].astype(np.int32)
        return jnp.concatenate([(packed >> bits * part) & (2**bits - 1) for part in range(port.per_byte)], 1)

    values: list[jax.Array] = []
    for op in program.ops:
        args = [values[i] for i in op.args]
        if op.name == "input":
            value = read(program.inputs[op.value], refs[op.value])
        elif op.name == "const":
            value = widen(jnp.asarray(op.constant), op.kind)
        elif op.name == "lane":
            value = lax.broadcasted_iota(np.int32, shapes[op.kind], 1).astype(op.dtype)
        elif op.name in REDUCTIONS:
            value = _reduce(op.name, widen(args[0], Kind.ELEMENT))[:, None]
        else:
            value = apply(op, [widen(x, op.kind) for x in args])
        values.append(value)
    for port, ref, result in zip(program.outputs, refs[len(program.inputs) :], program.results):
        value = widen(values[result], port.kind)
        if port.per_byte > 1:
            parts = jnp.split(value.astype(np.int32), port.per_byte, 1)
            value = functools.reduce(jnp.bitwise_or, (x << 8 // port.per_byte * i for i, x in enumerate(parts)))
        ref[...] = (value.T if port.kind == Kind.BLOCK else value).astype(ref.dtype)
