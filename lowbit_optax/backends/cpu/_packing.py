"""Moves one block between packed codes and a byte per code.

`vectors` is as wide as a full block's packed bytes. `used` counts a short block's, and is None for a full one.
"""

import numpy as np

from ._llvm import Register, i64
from ._vectors import Vectors

_U8 = np.dtype(np.uint8)


def unpack(vectors: Vectors, per_byte: int, packed: Register, unpacked: Register, used: Register | None) -> None:
    f, bits = vectors.f, 8 // per_byte
    if used:  # A whole vector could run past the end of the array.
        packed = _copy(vectors, f.stack(vectors.width), packed, used)
    codes = vectors.load(_U8, packed, i64(0))
    for part in range(per_byte):
        shifted = f.binary("lshr", codes, vectors.constant(np.uint8(bits * part)))
        masked = f.binary("and", shifted, vectors.constant(np.uint8(2**bits - 1)))
        vectors.store(masked, unpacked, f.binary("mul", used or i64(vectors.width), part))


def pack(vectors: Vectors, per_byte: int, packed: Register, unpacked: Register, used: Register | None) -> None:
    f, codes = vectors.f, vectors.constant(np.uint8(0))
    for part in range(per_byte):
        loaded = vectors.load(_U8, unpacked, f.binary("mul", used or i64(vectors.width), part))
        codes = f.binary("or", codes, f.binary("shl", loaded, vectors.constant(np.uint8(8 // per_byte * part))))
    target = f.stack(vectors.width) if used else packed
    vectors.store(codes, target, i64(0))
    if used:
        _copy(vectors, packed, target, used)


def _copy(vectors: Vectors, target: Register, source: Register, size: Register) -> Register:
    vectors.f.call("void", "llvm.memcpy.p0.p0.i64", target, source, size, Register("i1", "false"))
    return target
