"""Patterns of operations that a GPU has fewer instructions for. Each gives the same bits as what it replaces."""

import functools
from typing import Any

import numpy as np

from ...blocks import Kind, Op
from ._builder import KernelBuilder, Value

_RIGHT_SHIFTS = ("shift_right_logical", "shift_right_arithmetic")
_HIGH_HALF = -(2**16)


def compute(builder: KernelBuilder, op: Op, args: list[Value], in_bytes: bool) -> Value:
    """A block program's elementwise operation. `in_bytes` says that a thread's bytes come four to a register."""
    x = args[0]
    if op.name == "select_n" and x.constant is not None:
        return builder.lift(args[1 + x.constant], kind=max(arg.op.kind for arg in args))
    if op.name == "select_n" and x.op.name == "and" and args[1].constant == 0 and op.dtype == np.float32:
        above, finite = x.args
        least = above.args[1].constant if above.op.name == "ge" and above.args[0].op.dtype == np.int32 else None
        if least is not None and least > 0 and _is_finite(finite, args[2]):
            # As LLVM spells the comparison, so that its other uses share it.
            bound = builder.constant(least - 1, np.int32, op.kind)
            return builder.emit("finite_if", [args[2], above.args[0], bound], op.dtype, op.kind)
    if op.name == "bitcast" and x.op.name == "bitcast" and x.args[0].op.dtype == op.dtype:
        return x.args[0]
    if op.name == "min" and op.dtype == np.float32 and x.op.name == "max":
        limit = args[1].constant
        if limit is not None and limit > 0 and x.args[1].constant == -limit:
            return builder.apply("clamp", x.args[0], args[1])
    if op.name == "convert" and op.dtype.name == "bfloat16" and x.op.name == "bitcast":
        masked = x.args[0]
        if masked.op.name == "and" and masked.args[1].constant == _HIGH_HALF:
            return builder.emit("high_half", masked.args[:1], op.dtype, masked.op.kind)
    if op.name == "mul" and op.dtype == np.uint32 and args[1].constant is not None and _is_position(x):
        return _multiplied(x, args[1].constant)
    if in_bytes and op.name == "add" and op.dtype == np.int32 and args[1].constant is not None and (byte := _byte(x)):
        return builder.emit("byte_plus", [byte], op.dtype, byte.op.kind, args[1].constant)
    if in_bytes and op.kind == Kind.ELEMENT and (byte := _on_bytes(op, args)):
        return byte.astype(op.dtype)
    return builder.compute(op, args)


def fold(name: str, x: Value, y: Value) -> Value:
    """One step of a reduction. Magnitudes compare as their bits do, and a float's comes free with the maximum."""
    if name == "max" and all(map(_is_magnitude, (x, y))):
        return x.builder.emit("bitcast", [x.builder.apply(name, *x.args, *y.args)], x.op.dtype, x.op.kind)
    return x.builder.apply(name, x, y)


def any_set(pieces: list[Value]) -> Value | None:
    """If each piece is `min(byte, 1)`, their block's maximum, with four bytes taken at a time."""
    found = [byte for x in pieces if x.op.name == "min" and x.args[1].constant == 1 and (byte := _byte(x.args[0]))]
    if len(found) < len(pieces):
        return None
    merged = functools.reduce(Value.__or__, found)
    builder = merged.builder
    words = builder.emit("with_neighbours", [merged], np.uint32, Kind.ELEMENT)
    return builder.apply("min", builder.emit("reduce_max", [words], np.uint32, Kind.BLOCK), 1).astype(np.int32)


def as_byte(x: Value, bits: int) -> Value:
    """A uint8 whose lowest `bits` are the code's. The masks and shifts that made it move onto bytes."""
    if x.op.name == "convert" and x.args[0].op.dtype.kind in "iu":
        return as_byte(x.args[0], bits)
    constant: Any = x.args[1].constant if len(x.args) == 2 else None
    if x.op.name == "and" and constant in range(256):
        return as_byte(x.args[0], constant.bit_length()) & constant
    if x.op.name in _RIGHT_SHIFTS and constant in range(8 - bits + 1):
        return as_byte(x.args[0], bits + constant) >> constant
    return x.astype(np.uint8)


def shift_left(x: Value, bits: int) -> Value:
    """`x << bits`. A byte's masks go last, where they join the next operation."""
    constant: Any = x.args[1].constant if x.op.dtype == np.uint8 and len(x.args) == 2 and bits else None
    if x.op.name == "and" and constant is not None:
        return shift_left(x.args[0], bits) & (constant << bits & 255)
    if x.op.name == "shift_right_logical" and constant == bits:
        return x.args[0] & (255 << bits & 255)
    return x << bits


def _is_finite(test: Value, x: Value) -> bool:
    is_below_infinity = test.op.name == "lt" and test.args[1].constant == np.inf
    return is_below_infinity and test.args[0].op.name == "abs" and test.args[0].args == [x]


def _is_magnitude(x: Value) -> bool:
    return x.op.name == "bitcast" and x.args[0].op.name == "abs" and x.args[0].op.dtype == np.float32


def _is_position(x: Value) -> bool:
    """Whether it is a sum of multiples of the lanes, and of values that a whole block shares."""
    if x.op.name in ("add", "mul", "and"):
        return x.op.kind == Kind.ELEMENT and all(map(_is_position, x.args))
    return x.op.name in ("lane", "widen", "const")


def _multiplied(x: Value, factor: int) -> Value:
    """Term by term. A thread's elements then differ by constants, and each takes one addition."""
    if x.op.name == "add":
        return _multiplied(x.args[0], factor) + _multiplied(x.args[1], factor)
    return x * factor


def _on_bytes(op: Op, args: list[Value]) -> Value | None:
    """The operation on the bytes that its arguments were widened from, if that loses no bit."""
    x, y = (_byte(arg) for arg in args) if len(args) == 2 else (None, None)
    if x and y and op.name == "or":
        return x | y
    if x and op.name == "shift_left" and (bits := args[1].constant) in range(8) and _greatest(x) << bits < 256:
        return shift_left(x, bits)
    return None


def _byte(x: Value) -> Value | None:
    return x.args[0] if x.op.name == "convert" and x.args[0].op.dtype == np.uint8 else None


def _greatest(byte: Value) -> int:
    constant = byte.args[1].constant if byte.op.name in ("and", "shift_right_logical") else None
    if constant is None:
        return 255
    return constant if byte.op.name == "and" else 255 >> constant
