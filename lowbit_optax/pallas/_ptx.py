"""The operations that are written in PTX.

Pallas's loads and stores have no mask, take 32-bit indices and name one array. These let one kernel body serve ragged
rows, arrays past 2**31 elements and many leaves.
"""

# mypy may be reading a jax that is too old for this back end.
# mypy: disable-error-code=attr-defined

from collections.abc import Iterator, Sequence
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import numpy as np
from jax.experimental.mosaic.gpu import utils
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxlib.mlir.dialects import llvm

from ..backends.tiles import Instruction, prefetches
from ..blocks import Op

Fragments = Any  # An mgpu.FragmentedArray in a tiled layout: one thread's registers.

_GLOBAL = 1  # LLVM's number for the GPU's global address space.


def compute(instruction: Instruction, op: Op, _refs: Sequence[Any], *args: Fragments) -> Fragments:
    """The instruction on all of a thread's elements."""
    length = args[0].layout.vector_length
    elements = ir.VectorType.get((length,), utils.dtype_to_ir_type(op.dtype))
    words, count = _as_words(elements), instruction.registers(op.dtype)
    registers = np.empty_like(args[0].registers)
    for index in np.ndindex(registers.shape):
        vectors = [x.registers[index] for x in args[: instruction.arity]]
        packs = [np.split(_elements(vector.bitcast(_as_words(x.type), x)), length // instruction.pack) for x in vectors]
        results = [
            result
            for operands in zip(*packs)
            for result in utils.inline_ptx(
                instruction.ptx, *np.concatenate(operands), result_types=[words.element_type] * count
            )
        ]
        registers[index] = vector.bitcast(elements, vector.from_elements(words, results))
    return mgpu.FragmentedArray(_registers=registers, _layout=args[0].layout, _is_signed=utils.is_signed(op.dtype))


def _as_words(elements: Any) -> ir.VectorType:
    """A vector's type with narrow elements packed into 32-bit ones."""
    count = utils.bitwidth(elements) // 32
    return elements if count == elements.shape[0] else ir.VectorType.get((count,), _integer(32))


def _elements(register: Any) -> np.ndarray:
    return np.array([_element(register, i) for i in range(register.type.shape[0])], object)


def prefetch(loads: Sequence[Op], tiles: int, op: Op, refs: Sequence[Any], *args: Fragments) -> None:
    """The kernel operation "prefetch", in the first `tiles` tiles. `args` has the arguments of all the loads."""
    places, addresses, count = [], [], len(args) // len(loads)
    for i, (load, ref) in enumerate(zip(loads, refs)):
        for _, address, _ in _addresses(load, [ref], *args[i * count : (i + 1) * count]):
            addresses.append(address)
            places.append(f"${len(addresses) - 1}+{op.value.distance(load)}")
    late = f".reg .b32 tile; .reg .pred late; mov.u32 tile, %ctaid.x; setp.ge.u32 late, tile, {tiles};"
    utils.inline_ptx(f"{{ {late} {prefetches('late', places)} }}", *addresses)


def load(op: Op, refs: Sequence[Any], *where: Fragments) -> Fragments:
    """The kernel operation "load"."""
    layout = where[-1].layout
    stored = _stored_type(op.dtype, layout.vector_length)
    suffix, word, count = _words(stored)
    registers = np.empty_like(where[-1].registers)
    for index, address, mask in _addresses(op, refs, *where):
        ptx = f"@${count + 1} ld.global{suffix} {_operands(0, count)}, [${count}];"
        words = utils.inline_ptx(ptx, address, mask, result_types=[word] * count, has_side_effects=True)
        if suffix == ".b8":
            words = [arith.trunci(_integer(8), words[0])]
        value = vector.bitcast(stored, vector.from_elements(ir.VectorType.get((count,), words[0].type), words))
        registers[index] = arith.trunci(_vector(stored, _integer(1)), value) if op.dtype == np.bool_ else value
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=utils.is_signed(op.dtype))


def store(op: Op, refs: Sequence[Any], *args: Fragments) -> None:
    """The kernel operation "store"."""
    *where, values = args
    stored = _stored_type(op.dtype, values.layout.vector_length)
    suffix, word, count = _words(stored)
    for index, address, mask in _addresses(op, refs, *where):
        value = arith.extui(stored, values.registers[index]) if op.dtype == np.bool_ else values.registers[index]
        if suffix == ".b8":
            words: list[Any] = [arith.extui(word, utils.bitcast(value, _integer(8)))]
        else:
            value = vector.bitcast(ir.VectorType.get((count,), word), value)
            words = [_element(value, i) for i in range(count)]
        utils.inline_ptx(f"st.global{suffix} [$0], {_operands(1, count)};", address, *words, predicate=mask)


def _addresses(op: Op, refs: Sequence[Any], *where: Fragments) -> Iterator[tuple[Any, ir.Value, ir.Value]]:
    """For each of a thread's vectors: its index among the registers, its address and whether it is there."""
    *per_block, offsets, masks = where
    leaf, block, row, gap = (_element(x.registers.item()) for x in per_block)
    wide = _integer(64)
    pointer = utils.memref_ptr(refs[0])
    for number, ref in enumerate(refs[1:], 1):
        chosen = arith.cmpi(arith.CmpIPredicate.eq, leaf, mgpu.c(number, leaf.type))
        pointer = llvm.select(chosen, utils.memref_ptr(ref), pointer)
    pointer = llvm.addrspacecast(llvm.PointerType.get(_GLOBAL), pointer)
    start = arith.subi(
        arith.muli(arith.extui(wide, block), mgpu.c(op.value.stride, wide)),
        arith.muli(arith.extui(wide, row), arith.extui(wide, gap)),
    )
    item = _integer(8 * op.dtype.itemsize)
    pointer = utils.getelementptr(pointer, [start], item)
    for index, offset in np.ndenumerate(offsets.registers):
        address = utils.getelementptr(pointer, [arith.extui(wide, _element(offset))], item)
        yield index, address, _element(masks.registers[index])


def _stored_type(dtype: np.dtype, length: int) -> ir.VectorType:
    return ir.VectorType.get((length,), utils.dtype_to_ir_type(np.uint8 if dtype == np.bool_ else dtype))


def _words(stored: ir.VectorType) -> tuple[str, ir.Type, int]:
    """The instruction suffix that moves a vector, and the type and number of its registers. None has only 8 bits."""
    bits = utils.bitwidth(stored)
    if bits > 32:
        return f".v{bits // 32}.b32", _integer(32), bits // 32
    return f".b{bits}", _integer(max(bits, 16)), 1


def _operands(first: int, count: int) -> str:
    names = ", ".join(f"${first + i}" for i in range(count))
    return f"{{{names}}}" if count > 1 else names


def _integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def _vector(like: ir.VectorType, element: ir.Type) -> ir.VectorType:
    return ir.VectorType.get(like.shape, element)


def _element(register: Any, position: int = 0) -> ir.Value:
    return vector.extract(register, dynamic_position=[], static_position=[position])
