"""A block program's operations on LLVM vectors."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from ...blocks import REDUCTIONS, Op
from ._llvm import Function, Register, i64

_F32 = np.dtype(np.float32)
_INTEGER = {"shift_left": "shl", "shift_right_logical": "lshr", "shift_right_arithmetic": "ashr"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def scalar_type(dtype: np.dtype) -> str:
    """The type in registers. 16-bit floats are kept as their bits."""
    return "float" if dtype == _F32 else "i1" if dtype == np.bool_ else f"i{8 * dtype.itemsize}"


class Vectors:
    """Emits operations on vectors of one width."""

    def __init__(self, function: Function, width: int) -> None:
        self.f, self.width = function, width

    def type(self, scalar: str) -> str:
        return f"<{self.width} x {scalar}>"

    def constant(self, number: np.generic) -> Register:
        text = f"0x{np.float64(number).view(np.uint64):016X}" if number.dtype == _F32 else str(number).lower()
        scalar = scalar_type(number.dtype)
        return Register(self.type(scalar), f"splat ({scalar} {text})")

    def lanes(self) -> Register:
        return Register(self.type("i32"), f"<{', '.join(f'i32 {lane}' for lane in range(self.width))}>")

    def splat(self, x: Register) -> Register:
        """A scalar, or a vector of one, in every lane."""
        if not x.type.startswith("<"):
            x = self.f.let(f"<1 x {x.type}>", f"bitcast {x} to <1 x {x.type}>")
        return self.f.let(
            self.type(_element(x)), f"shufflevector {x}, {x.type} poison, {self.type('i32')} zeroinitializer"
        )

    def cast(self, instruction: str, x: Register, scalar: str) -> Register:
        return self.f.let(self.type(scalar), f"{instruction} {x} to {self.type(scalar)}")

    def select(self, condition: Register, yes: Register, no: Register) -> Register:
        return self.f.let(yes.type, f"select {condition}, {yes}, {no}")

    def compare(self, name: str, dtype: np.dtype, x: Register, y: Register) -> Register:
        if dtype == _F32:
            test = "fcmp une" if name == "ne" else f"fcmp o{name}"
        else:
            test = f"icmp {'' if name in ('eq', 'ne') else _sign(dtype)}{name}"
        return self.f.let(self.type("i1"), f"{test} {x}, {y.name}")

    def load(self, dtype: np.dtype, base: Register, index: Register, mask: Register | None = None) -> Register:
        scalar = "i8" if dtype == np.bool_ else scalar_type(dtype)
        type, address = self.type(scalar), self.f.at(base, scalar, index)
        if mask is None:
            x = self.f.load(type, address)
        else:
            name = f"llvm.masked.load.{self._suffix(scalar)}.p0"
            x = self.f.call(type, name, address, Register("i32", "1"), mask, Register(type, "zeroinitializer"))
        return self.cast("trunc", x, "i1") if dtype == np.bool_ else x

    def store(self, x: Register, base: Register, index: Register, mask: Register | None = None) -> None:
        x = self.cast("zext", x, "i8") if _element(x) == "i1" else x
        address = self.f.at(base, _element(x), index)
        if mask is None:
            self.f.store(x, address)
        else:
            self.f.call(
                "void", f"llvm.masked.store.{self._suffix(_element(x))}.p0", x, address, Register("i32", "1"), mask
            )

    def reduce(self, op: Op, base: Register, group: int) -> Register:
        """Folds each of `width` groups of values in memory. Together they take fewer shuffles than one at a time."""
        x = Vectors(self.f, self.width * group).load(op.dtype, base, i64(0))
        while group > 1:
            x, group = Vectors(self.f, self.width * group // 2).fold_halves(op, x, group), group // 2
        return x

    def fold_halves(self, op: Op, x: Register, group: int) -> Register:
        """One step of the reduction `op`, on each group of lanes in a vector of twice this width."""
        half, halves = group // 2, []
        for offset in (0, half):
            lanes = ", ".join(f"i32 {lane // half * group + lane % half + offset}" for lane in range(self.width))
            shuffle = f"shufflevector {x}, {x.type} poison, {self.type('i32')} <{lanes}>"
            halves.append(self.f.let(self.type(_element(x)), shuffle))
        return self.apply(REDUCTIONS[op.name], op.dtype, op.dtype, halves)

    def apply(self, name: str, dtype: np.dtype, result: np.dtype, args: Sequence[Register]) -> Register:
        """An elementwise operation on arguments of `dtype`. None is approximated."""
        x, y, is_float = args[0], args[-1], dtype == _F32
        match name:
            case "convert":
                return self._convert(x, dtype, result)
            case "bitcast":
                return self.cast("bitcast", x, scalar_type(result))
            case "select_n":
                return self.select(x, args[2], args[1])
            case "max" | "min" if is_float:
                return self._extreme("gt" if name == "max" else "lt", *sorted(args, key=_is_constant))
            case "max" | "min":
                return self._intrinsic(_sign(dtype) + name, x, y)
            case "abs":
                return self._intrinsic("fabs", x) if is_float else self._intrinsic("abs", x, Register("i1", "false"))
            case "sqrt" | "pow" | "exp" | "log":
                return self._intrinsic(name, *args)
            case "rsqrt":
                return self.f.binary("fdiv", self.constant(np.float32(1)), self._intrinsic("sqrt", x))
            case "round":
                return self._intrinsic("roundeven", x)
            case "neg":
                return self.f.let(x.type, f"fneg {x}" if is_float else f"sub {x.type} zeroinitializer, {x.name}")
            case "not":
                return self.f.binary("xor", x, self.constant(~dtype.type(0)))
        if name in _COMPARISONS:
            return self.compare(name, dtype, x, y)
        return self.f.binary("f" + name if is_float else _INTEGER.get(name, name), x, y)

    def multiply_add(self, x: Register, y: Register, z: Register) -> Register:
        return self._intrinsic("fmuladd", x, y, z)

    def _extreme(self, test: str, x: Register, y: Register) -> Register:
        """A maximum or minimum that keeps NaN, as XLA's does. One instruction when `y` is a constant."""
        result = self.select(self.compare(test, _F32, y, x), y, x)
        if _is_constant(y):
            return result
        all_ones = self.cast("sext", self.compare("ne", _F32, y, y), "i32")  # That is a NaN too.
        return self.cast("bitcast", self.f.binary("or", self.cast("bitcast", result, "i32"), all_ones), "float")

    def _convert(self, x: Register, source: np.dtype, target: np.dtype) -> Register:
        if source == np.float16:
            return self.cast("fpext", self.cast("bitcast", x, "half"), "float")
        if target == np.float16:
            return self.cast("bitcast", self.cast("fptrunc", x, "half"), "i16")
        if source == jnp.bfloat16:
            return self.cast("bitcast", self._bits("shl", self.cast("zext", x, "i32"), 16), "float")
        if target == jnp.bfloat16:
            return self._to_bfloat16(x)
        if source == _F32:
            x = self.cast(f"fpto{_sign(target)}i", x, "i32")
            return self.f.let(x.type, f"freeze {x}")  # Out of range, it is any integer, and not undefined.
        if target == _F32:
            return self.cast(f"{_sign(source)}itofp", x, "float")
        if source.itemsize == target.itemsize:
            return x
        instruction = "trunc" if target.itemsize < 4 else "sext" if source.kind == "i" else "zext"
        return self.cast(instruction, x, scalar_type(target))

    def _to_bfloat16(self, x: Register) -> Register:
        """Rounds to nearest even. LLVM's own conversion is a library call per element on most processors."""
        bits = self.cast("bitcast", x, "i32")
        is_odd = self._bits("and", self._bits("lshr", bits, 16), 1)
        rounded = self.f.binary("add", self._bits("add", bits, 0x7FFF), is_odd)
        rounded = self.select(self.compare("ne", _F32, x, x), self.constant(np.int32(0x7FC00000)), rounded)
        return self.cast("trunc", self._bits("lshr", rounded, 16), "i16")

    def _bits(self, instruction: str, x: Register, number: int) -> Register:
        return self.f.binary(instruction, x, self.constant(np.int32(number)))

    def _intrinsic(self, name: str, x: Register, *rest: Register) -> Register:
        return self.f.call(x.type, f"llvm.{name}.{self._suffix(_element(x))}", x, *rest)

    def _suffix(self, scalar: str) -> str:
        return f"v{self.width}{'f32' if scalar == 'float' else scalar}"


def _element(x: Register) -> str:
    return x.type.split()[-1].rstrip(">")


def _sign(dtype: np.dtype) -> str:
    return "s" if dtype.kind == "i" else "u"


def _is_constant(x: Register) -> bool:
    return x.name.startswith("splat")
