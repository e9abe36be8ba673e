"""The PTX for operations of which NVIDIA's compilers would make more instructions than they need."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.backend import get_default_device

from ...blocks import Kind, Op
from ._kernel import Tile

# By operation, argument type and result type. Subnormals count as zero, as they do in XLA on CPUs and TPUs.
# That includes a divisor's reciprocal, so dividing by more than 2**126 gives zero.
_ON_ONE = {
    ("div", "float32", "float32"): "div.approx.ftz.f32 $0, $1, $2;",
    ("sqrt", "float32", "float32"): "sqrt.approx.ftz.f32 $0, $1;",
    ("rsqrt", "float32", "float32"): "rsqrt.approx.ftz.f32 $0, $1;",
    ("convert", "float32", "int32"): "cvt.rzi.s32.f32 $0, $1;",
    # LLVM would select once for each condition.
    ("finite_if", "float32", "float32"): "{ .reg .pred p; .reg .f32 x; setp.gt.s32 p, $2, $3; abs.f32 x, $1; "
    "setp.lt.and.f32 p, x, 0f7F800000, p; selp.f32 $0, $1, 0f00000000, p; }",
    # LLVM would narrow the packing of codes to 16-bit instructions, which the GPU has to imitate.
    ("shift_left", "uint32", "uint32"): "shl.b32 $0, $1, $2;",
}
_ON_TWO = {
    ("convert", "bfloat16", "float32"): "{ .reg .b32 x; mov.b32 x, $2; shl.b32 $0, x, 16; and.b32 $1, x, 0xffff0000; }",
    ("high_half", "int32", "bfloat16"): "prmt.b32 $0, $1, $2, 0x7632;",
}
_CLAMP = "min.NaN.xorsign.abs.f32 $0, $1, $2;"
_EACH_BYTE = 0x01010101


class Instruction(NamedTuple):
    """PTX for `pack` elements. Its operands are the result's registers, then those of the first `arity` arguments."""

    ptx: str
    arity: int
    pack: int = 1

    def registers(self, dtype: np.dtype) -> int:
        """How many registers the elements of one operand take."""
        return self.pack * dtype.itemsize // 4


def can_prefetch(capability: int) -> bool:
    """Whether the card's cache holds what is prefetched with room to spare. Those left out may have only 2 to 6 MB."""
    return capability == 80 or capability >= 89


def prefetches(skip: str, addresses: Sequence[str]) -> str:
    """PTX that prefetches at least two addresses, unless the predicate `skip` holds.

    Given one branch, ptxas would make it a predicate, and then move the prefetches and the loads before them to the
    end of the kernel. Two stay where they are.
    """
    *first, last = (f"prefetch.global.L2 [{address}];" for address in addresses)
    return f"@{skip} bra.uni DONE; {' '.join(first)} @{skip} bra DONE; {last} DONE:"


def capability(otherwise: str) -> int:
    """The compute capability of JAX's default device, such as 90."""
    return int(getattr(get_default_device(), "compute_capability", otherwise).replace(".", ""))


def instruction(op: Op, args: list[Op], tile: Tile, capability: int) -> Instruction | None:
    """The PTX for an elementwise operation on a card of this compute capability, such as 90, if there is any."""
    if not args:
        return None
    key = op.name, args[0].dtype.name, op.dtype.name
    if op.name == "clamp" and capability >= 86:
        return Instruction(_CLAMP, 2)
    if op.kind == Kind.ELEMENT and tile.vector > 1 and (ptx := _ON_TWO.get(key)):
        return Instruction(ptx, 1, 2)
    if op.name == "byte_plus" and op.kind == Kind.ELEMENT:
        products = (f"dp4a.u32.u32 ${i}, x, {256**i}, {op.value % 2**32};" for i in range(4))
        return Instruction(f"{{ .reg .b32 x; mov.b32 x, $4; {' '.join(products)} }}", 1, 4)
    if op.name == "with_neighbours":
        return Instruction(f"{{ .reg .b32 x; mov.b32 x, $4; {' '.join(f'mov.b32 ${i}, x;' for i in range(4))} }}", 1, 4)
    if op.dtype == np.uint8 and op.kind == Kind.ELEMENT and tile.in_bytes:
        return _on_four_bytes(op, args[-1])
    ptx = _ON_ONE.get(key)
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
