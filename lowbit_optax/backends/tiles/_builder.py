"""Collects a kernel's operations."""

import dataclasses
import functools
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from ...blocks import Kind, Op

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_EFFECTS = ("store", "prefetch", "barrier")


@dataclasses.dataclass(frozen=True)
class Value:
    """The result of an operation. Python's operators add more operations."""

    builder: "KernelBuilder"
    index: int

    @property
    def op(self) -> Op:
        return self.builder.ops[self.index]

    @property
    def args(self) -> "list[Value]":
        return [Value(self.builder, index) for index in self.op.args]

    @property
    def constant(self) -> Any:
        """The Python number that it equals, or None if it is no constant."""
        return self.op.constant.item() if self.op.name == "const" else None

    def __add__(self, other: "Value | int") -> "Value":
        return self if other == 0 else self.builder.apply("add", self, other)

    def __sub__(self, other: "Value | int") -> "Value":
        return self if other == 0 else self.builder.apply("sub", self, other)

    def __mul__(self, other: "Value | int") -> "Value":
        return self.builder.apply("mul", self, other)

    def __floordiv__(self, other: "Value | int") -> "Value":
        return self.builder.apply("div", self, other)

    def __lt__(self, other: "Value | int") -> "Value":
        return self.builder.apply("lt", self, other)

    def __ge__(self, other: "Value | int") -> "Value":
        return self.builder.apply("ge", self, other)

    def __and__(self, other: "Value | int") -> "Value":
        return self.builder.apply("and", self, other)

    def __or__(self, other: "Value") -> "Value":
        return self.builder.apply("or", self, other)

    def __lshift__(self, bits: int) -> "Value":
        return self.builder.apply("shift_left", self, bits) if bits else self

    def __rshift__(self, bits: int) -> "Value":
        return self.builder.apply("shift_right_logical", self, bits) if bits else self

    def astype(self, dtype: DTypeLike) -> "Value":
        builder = self.builder
        if self.op.dtype == dtype:
            return self
        if self.op.dtype == bool:
            return builder.where(self, builder.constant(1, np.int32), 0).astype(dtype)
        if np.dtype(dtype) == bool:
            return builder.apply("ne", self.astype(np.float32), 0)
        return builder.emit("convert", [self], dtype, self.op.kind)


class KernelBuilder:
    """Operations in order. One that repeats an earlier one is not added again."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._known: dict[Op, int] = {}

    def emit(self, name: str, args: list[Value], dtype: DTypeLike, kind: Kind, value: Any = None) -> Value:
        op = Op(name, tuple(arg.index for arg in args), np.dtype(dtype), kind, value)
        if op not in self._known:
            self._known[op] = len(self.ops)
            self.ops.append(op)
        return Value(self, self._known[op])

    def barrier(self) -> None:
        self.emit("barrier", [], bool, Kind.BLOCK, len(self.ops))
        self._known = {op: index for op, index in self._known.items() if op.name != "load"}

    def finish(self) -> tuple[Op, ...]:
        """The operations that have an effect, and those that they need."""
        live = {index for index, op in enumerate(self.ops) if op.name in _EFFECTS}
        for index in reversed(range(len(self.ops))):
            if index in live:
                live.update(self.ops[index].args)
        renumbered = {old: new for new, old in enumerate(sorted(live))}
        return tuple(
            self.ops[old]._replace(args=tuple(renumbered[i] for i in self.ops[old].args)) for old in renumbered
        )

    def constant(self, number: Any, dtype: DTypeLike, kind: Kind = Kind.BLOCK) -> Value:
        return self.emit("const", [], dtype, kind, np.array(number, dtype).tobytes())

    def lift(self, x: Any, dtype: DTypeLike = np.uint32, kind: Kind = Kind.BLOCK) -> Value:
        """A value, or a number taken as `dtype`, as a value of this kind."""
        if not isinstance(x, Value):
            return self.constant(x, dtype, kind)
        if x.op.name == "const":
            return self.constant(x.op.constant, x.op.dtype, kind)
        return x if x.op.kind == kind else self.emit("widen", [x], x.op.dtype, kind)

    def apply(self, name: str, *args: Any) -> Value:
        """An elementwise operation. Numbers take the type of the last value among the arguments."""
        values = [arg for arg in args if isinstance(arg, Value)]
        dtype, kind = values[-1].op.dtype, max(value.op.kind for value in values)
        lifted = [self.lift(arg, dtype, kind) for arg in args]
        return self.emit(name, lifted, bool if name in _COMPARISONS else dtype, kind)

    def where(self, condition: Value | None, yes: Any, no: Any) -> Value:
        """Selects; two numbers are taken as uint32. None is the condition that always holds."""
        if not isinstance(yes, Value) and not isinstance(no, Value):
            yes = self.lift(yes)
        return yes if condition is None else self.apply("select_n", condition, no, yes)

    def all(self, *conditions: Value | None) -> Value | None:
        given = [condition for condition in conditions if condition is not None]
        return functools.reduce(Value.__and__, given) if given else None

    def compute(self, op: Op, args: list[Value]) -> Value:
        """A block program's elementwise operation."""
        if op.name == "convert":
            return args[0].astype(op.dtype)
        if op.name == "bitcast":
            return self.emit("bitcast", args, op.dtype, args[0].op.kind)
        if op.name == "not":  # Mosaic GPU fails on a bool's.
            return self.apply("xor", args[0], ~op.dtype.type(0))
        return self.apply(op.name, *args)
