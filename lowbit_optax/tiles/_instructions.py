"""The PTX for operations of which NVIDIA's compilers would make more instructions than they need."""

from typing import NamedTuple

import numpy as np
from jax.extend.backend import get_default_device

from ..blocks import Kind, Op
from ._kernel import Tile

# By operation, argument type and result type. Subnormals count as zero, as they do in XLA on CPUs and TPUs.
# That includes a divisor's reciprocal, so dividing by more than 2**126 gives zero.
_ON_ONE = {
    ("div", "float32", "float32"): "div.approx.ftz.f32 $0, $1, $2;",
    ("sqrt", "float32", "float32"): "sqrt.approx.ftz.f32 $0, $1;",
    ("rsqrt", "float32", "float32"): "rsqrt.approx.ftz.f32 $0, $1;",
    ("convert", "float32", "int32"): "cvt.rzi.s32.f32 $0, $1;",
    # LLVM would narrow the packing of codes to 16-bit instructions, which the GPU has to imitate.
    ("shift_left", "uint32", "uint32"): "shl.b32 $0, $1, $2;",
}
_CLAMP = "min.NaN.xorsign.abs.f32 $0, $1, $2;"
PREFETCH_FROM = 90  # Some older cards have too small a cache for what is prefetched.
_EACH_BYTE = 0x01010101


class Instruction(NamedTuple):
    """PTX whose operands are the result and then the first `arity` arguments, `pack` elements to a register."""

    ptx: str
    arity: int
    pack: int = 1


def capability(otherwise: str) -> int:
    """The compute capability of JAX's default device, such as 90."""
    return int(getattr(get_default_device(), "compute_capability", otherwise).replace(".", ""))


def instruction(op: Op, args: list[Op], tile: Tile, capability: int) -> Instruction | None:
    """The PTX for an elementwise operation on a card of this compute capability, such as 90, if there is any."""
    if not args:
        return None
    if op.name == "clamp" and capability >= 86:
        return Instruction(_CLAMP, 2)
    if op.dtype == np.uint8 and op.kind == Kind.ELEMENT and tile.in_bytes:
        return _on_four_bytes(op, args[-1])
    ptx = _ON_ONE.get((op.name, args[0].dtype.name, op.dtype.name))
    return Instruction(ptx, len(args)) if ptx else None


def _on_four_bytes(op: Op, last: Op) -> Instruction | None:
    if op.name == "or":
        return Instruction("or.b32 $0, $1, $2;", 2, 4)
    if last.name != "const" or op.name not in ("and", "shift_left", "shift_right_logical"):
        return None
    constant = int(last.constant)
    if op.name == "and":
        return Instruction(f"and.b32 $0, $1, {constant * _EACH_BYTE};", 1, 4)
    shift, kept = ("shl.b32", 255 << constant & 255) if op.name == "shift_left" else ("shr.u32", 255 >> constant)
    return Instruction(f"{shift} $0, $1, {constant}; and.b32 $0, $0, {kept * _EACH_BYTE};", 1, 4)
