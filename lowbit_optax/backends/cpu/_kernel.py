"""Generates the function that runs a block program over a range of blocks.

Blocks go in batches that fit the first-level cache. Each pass covers the whole batch before the next begins, so the
per-block arithmetic between passes is vectorised across blocks, and no reduction's latency is waited for.
"""

import collections
import math
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ...blocks import FOLDED_ROWS, REDUCTIONS, Kind, Program, identity
from ._llvm import Function, Register, i64
from ._packing import pack, unpack
from ._passes import Pass, products_to_fuse, split
from ._rewrites import rewritten
from ._vectors import Vectors

_LANES, _BATCH_ELEMENTS = 16, 2048
_HUGE_PAGE, _MADV_HUGEPAGE = 2**21, 14
_I32 = np.dtype(np.int32)


def generate(program: Program, ragged: bool, width: int) -> str:
    """LLVM IR for `@blocks(arrays, size, columns, first, stop)`, which takes up to `width` elements at a time.

    Unless `ragged`, every block must be full, and no port may have `rows`.
    """
    return _Emitter(rewritten(program), ragged, width).text()


class _Block(NamedTuple):
    """One block of the batch: its number there, its row, its first column, and its length."""

    number: Register
    row: Register
    column: Register
    length: Register


class _Emitter:
    def __init__(self, program: Program, ragged: bool, width: int) -> None:
        self.program, self.ragged, self.f = program, ragged, Function()
        self.batch = min(_LANES, 2 ** max(_BATCH_ELEMENTS // program.block, 1).bit_length() // 2)
        self.across = Vectors(self.f, self.batch)
        self.along = Vectors(self.f, math.gcd(program.block, width))
        self.kept = Vectors(self.f, self.along.width // 2)  # A register: what a block's reduction is folded to.
        self.columns = Register("i64", "%columns")
        self.ports = program.inputs + program.outputs
        arrays = Register("ptr", "%arrays")
        self.arrays = [self.f.load("ptr", self.f.at(arrays, "ptr", i64(i))) for i in range(len(self.ports))]
        # Scratch for a batch: by operation, for packed ports a byte per code, and where each block lies.
        size = self.batch * program.block
        self.per_element: dict[int, Register] = collections.defaultdict(lambda: self.f.stack(4 * size))
        self.unpacked = {i: self.f.stack(size + program.block) for i, p in enumerate(self.ports) if p.per_byte > 1}
        self.per_block: dict[int, Register] = collections.defaultdict(lambda: self.f.stack(4 * self.batch))
        self.places = [self.f.stack(8 * self.batch) for _ in ("row", "column")]
        self.partial: dict[int, Register] = collections.defaultdict(lambda: self.f.stack(4 * self.batch * width))
        self.values: dict[int, Register] = {}
        self.once, *self.passes = split(program)
        self.fused = products_to_fuse(program)

    def text(self) -> str:
        f, program = self.f, self.program
        if sys.platform == "linux":
            self._ask_for_huge_pages()
        scalars = Vectors(f, 1)
        for i, op in enumerate(program.ops):
            if op.kind == Kind.SCALAR and op.name == "input":
                self.values[i] = scalars.load(op.dtype, self.arrays[op.value], i64(0))
            elif op.kind == Kind.SCALAR and op.name != "const":
                self.values[i] = self._apply(scalars, i, {})
        with f.loop(i64(0), i64(program.block), self.along.width) as lane:
            self._vector(self.once, _Block(*[i64(0)] * 4), lane, None, {}, {})
        stop = Register("i64", "%stop")
        with f.loop(Register("i64", "%first"), stop, self.batch) as self.first:
            self.count = self._least(f.binary("sub", stop, self.first), i64(self.batch))
            self.present = self._lanes_below(self.across, self.count)
            self._locate()
            self._each_packed(range(len(program.inputs)), unpack)
            streams = [i for i, port in enumerate(program.inputs) if port.kind == Kind.ELEMENT and not port.rows]
            for number, current in enumerate(self.passes):
                self._between(current)
                if (
                    current.per_element
                    or current.restored
                    or current.reductions
                    or self._outputs(current, Kind.ELEMENT)
                ):
                    self._sweep(current, streams[number :: len(self.passes)])
            self._each_packed(range(len(program.inputs), len(self.ports)), pack)
        attributes = 'nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512"'
        return f.text(f"void @blocks(ptr %arrays, i64 %size, i64 %columns, i64 %first, i64 %stop) {attributes}")

    def _ask_for_huge_pages(self) -> None:
        """A large new array is fresh from the system, and faulting it in 4 KB at a time takes longer than the step."""
        f, program = self.f, self.program
        for output, port in enumerate(program.outputs):
            if port.kind != Kind.ELEMENT or port.rows or output in dict(program.aliases).values():
                continue
            size = f.binary("udiv", f.binary("mul", Register("i64", "%size"), port.dtype.itemsize), port.per_byte)
            is_large = f.let("i1", f"icmp sge {size}, {2 * _HUGE_PAGE}")
            with f.when(f.binary("and", is_large, f.let("i1", "icmp eq i64 %first, 0"))):
                begin = f.let("i64", f"ptrtoint {self.arrays[len(program.inputs) + output]} to i64")
                start = f.binary("and", f.binary("add", begin, _HUGE_PAGE - 1), -_HUGE_PAGE)
                length = f.binary("sub", f.binary("and", f.binary("add", begin, size), -_HUGE_PAGE), start)
                f.call("i32", "madvise", start, length, Register("i32", str(_MADV_HUGEPAGE)))

    def _locate(self) -> None:
        if not self.ragged:
            return
        f = self.f
        per_row = self._divide_up(self.columns, self.program.block)
        with f.loop(i64(0), self.count) as number:
            block = f.binary("add", self.first, number)
            row, column = f.binary("udiv", block, per_row), f.binary("urem", block, per_row)
            for place, value in zip(self.places, (row, f.binary("mul", column, self.program.block))):
                f.store(value, f.at(place, "i64", number))

    def _block(self, number: Register) -> _Block:
        f, size = self.f, self.program.block
        if not self.ragged:  # Then the rows may as well be one.
            return _Block(number, i64(0), f.binary("mul", f.binary("add", self.first, number), size), i64(size))
        row, column = (f.load("i64", f.at(place, "i64", number)) for place in self.places)
        return _Block(number, row, column, self._least(f.binary("sub", self.columns, column), i64(size)))

    def _offset(self, block: _Block, per_byte: int = 1) -> Register:
        """Where the block begins in an array that has `per_byte` elements to an item."""
        row = self.f.binary("mul", block.row, self._divide_up(self.columns, per_byte))
        return self.f.binary("add", row, self.f.binary("udiv", block.column, per_byte))

    def _between(self, current: Pass) -> None:
        """The per-block arithmetic before a pass, a block to a lane."""
        f, across = self.f, self.across
        for i in current.per_block:
            op = self.program.ops[i]
            if op.name == "start":
                with f.loop(i64(0), self.count) as number:
                    start = f.let("i32", f"trunc {self._offset(self._block(number))} to i32")
                    f.store(start, f.at(self.per_block[i], "i32", number))
                self.values[i] = across.load(op.dtype, self.per_block[i], i64(0))
                continue
            if op.name in REDUCTIONS:
                self.values[i] = across.reduce(op, self.partial[i], self.kept.width)
            elif op.name == "input":
                self.values[i] = across.load(op.dtype, self.arrays[op.value], self.first, self.present)
            else:
                self.values[i] = self._apply(across, i, {j: self.values[j] for j in op.args if self._is_block(j)})
            across.store(self.values[i], self.per_block[i], i64(0))
        for port, i in self._outputs(current, Kind.BLOCK):
            value = self.values[i] if self._is_block(i) else self._scalar(across, i)
            across.store(value, self.arrays[port], self.first, self.present)

    def _sweep(self, current: Pass, prefetch: list[int]) -> None:
        """One pass over the elements of the batch."""
        f, along, ops = self.f, self.along, self.program.ops
        with f.loop(i64(0), self.count) as number:
            block = self._block(number)
            used = {j for i in current.per_element + current.reductions for j in ops[i].args}
            used |= {i for _, i in self._outputs(current, Kind.ELEMENT)}
            one = Vectors(f, 1)
            shared = {
                i: along.splat(one.load(ops[i].dtype, self.per_block[i], number))
                for i in sorted(used)
                if self._is_block(i)
            }
            totals = {i: f.stack(4 * along.width) for i in current.reductions}
            for i, total in totals.items():
                along.store(along.constant(identity(ops[i])), total, i64(0))
            whole = f.binary("and", block.length, -along.width)
            with f.when(f.let("i1", f"icmp sgt {whole}, 0")), f.loop(i64(0), whole, along.width) as lane:
                self._vector(current, block, lane, None, dict(shared), totals)
                self._prefetch(block, lane, prefetch)
            if self.ragged:
                # A short block runs a little past its end, to zero the codes that share its last byte.
                stop = self._least(f.binary("add", block.length, self.program.parts - 1), i64(self.program.block))
                with f.when(f.let("i1", f"icmp slt {whole}, {stop.name}")), f.loop(whole, stop, along.width) as lane:
                    mask = self._lanes_below(along, f.binary("sub", block.length, lane))
                    self._vector(current, block, lane, mask, dict(shared), totals)
            for i, total in totals.items():
                halved = self.kept.fold_halves(ops[i], along.load(ops[i].dtype, total, i64(0)), along.width)
                self.kept.store(halved, self.partial[i], f.binary("mul", number, self.kept.width))

    def _vector(
        self,
        current: Pass,
        block: _Block,
        lane: Register,
        mask: Register | None,
        values: dict[int, Register],
        totals: dict[int, Register],
    ) -> None:
        """One vector of elements through one pass."""
        f, along, ops = self.f, self.along, self.program.ops
        in_array = f.binary("add", self._offset(block), lane)
        in_batch = f.binary("add", f.binary("mul", block.number, self.program.block), lane)
        for i in current.restored:
            values[i] = along.load(ops[i].dtype, self.per_element[i], lane if i in self.once.saved else in_batch)
        for i in current.per_element:
            op = ops[i]
            if op.name == "lane":
                values[i] = f.binary("add", along.splat(f.let("i32", f"trunc {lane} to i32")), along.lanes())
            elif op.name != "input":
                values[i] = self._apply(along, i, values)
            elif op.value in self.unpacked:
                values[i] = along.load(op.dtype, self.unpacked[op.value], in_batch)
            else:
                index = f.binary("add", block.column, lane) if self.ports[op.value].rows else in_array
                values[i] = along.load(op.dtype, self.arrays[op.value], index, mask)
            if i in current.saved:
                along.store(values[i], self.per_element[i], in_batch)
        for i, total in totals.items():
            op, term = ops[i], values.get(ops[i].args[0]) or self._scalar(along, ops[i].args[0])
            term = along.select(mask, term, along.constant(identity(op))) if mask else term
            folded = along.apply(REDUCTIONS[op.name], op.dtype, op.dtype, [along.load(op.dtype, total, i64(0)), term])
            along.store(folded, total, i64(0))
        for port, i in self._outputs(current, Kind.ELEMENT):
            value = values.get(i) or self._scalar(along, i)
            if port in self.unpacked:
                value = along.select(mask, value, along.constant(np.uint8(0))) if mask else value
                along.store(value, self.unpacked[port], in_batch)
            elif self.ports[port].rows:
                self._fold(port, value, block, lane, mask)
            else:
                along.store(value, self.arrays[port], in_array, mask)

    def _fold(self, port: int, value: Register, block: _Block, lane: Register, mask: Register | None) -> None:
        """Folds a vector into those above it in its group of rows."""
        f, along, dtype = self.f, self.along, self.ports[port].dtype
        index = f.binary("add", self._offset(block._replace(row=f.binary("udiv", block.row, FOLDED_ROWS))), lane)
        above = along.load(dtype, self.arrays[port], index, mask)
        folded = along.apply(REDUCTIONS[self.ports[port].rows], dtype, dtype, [above, value])
        is_first = f.let("i1", f"icmp eq {f.binary('urem', block.row, FOLDED_ROWS)}, 0")
        along.store(along.select(is_first, value, folded), self.arrays[port], index, mask)

    def _prefetch(self, block: _Block, lane: Register, inputs: list[int]) -> None:
        """Only the first pass reads memory. Each asks for a share of the next batch, so that the bus never idles."""
        f = self.f
        for i in inputs:
            port = self.ports[i]
            ahead = f.binary("udiv", f.binary("add", lane, _BATCH_ELEMENTS), port.per_byte)
            index = f.binary("add", self._offset(block, port.per_byte), ahead)
            address = f.at(self.arrays[i], f"i{8 * port.dtype.itemsize}", index)
            for offset in range(0, self.along.width * port.dtype.itemsize // port.per_byte, 64):
                line = f.at(address, "i8", i64(offset))
                f.call("void", "llvm.prefetch.p0", line, *(Register("i32", flag) for flag in "031"))  # read, L1, data

    def _each_packed(self, ports: range, convert: Callable[..., None]) -> None:
        f, size = self.f, self.program.block
        for i in filter(self.unpacked.__contains__, ports):
            per_byte = self.ports[i].per_byte
            with f.loop(i64(0), self.count) as number:
                block = self._block(number)
                packed = f.at(self.arrays[i], "i8", self._offset(block, per_byte))
                unpacked = f.at(self.unpacked[i], "i8", f.binary("mul", number, size))
                for is_full, test in self._cases(block):
                    with f.when(test):
                        used = None if is_full else self._divide_up(block.length, per_byte)
                        convert(Vectors(f, size // per_byte), per_byte, packed, unpacked, used)

    def _cases(self, block: _Block) -> Iterator[tuple[bool, Register]]:
        """For a full block and, if there can be one, a short one: which it is, and the test for it."""
        for is_full in (True, False) if self.ragged else (True,):
            yield is_full, self.f.let("i1", f"icmp {'eq' if is_full else 'ne'} {block.length}, {self.program.block}")

    def _apply(self, vectors: Vectors, i: int, values: dict[int, Register]) -> Register:
        op = self.program.ops[i]
        product = self.fused.get(i)
        sources = op.args if product is None else (*self.program.ops[product].args, sum(op.args) - product)
        args = [values.get(j) or self._scalar(vectors, j) for j in sources]
        if product is not None:
            if op.name == "sub":
                negated = 0 if product == op.args[1] else 2
                args[negated] = vectors.apply("neg", op.dtype, op.dtype, [args[negated]])
            return vectors.multiply_add(*args)
        return vectors.apply(op.name, self.program.ops[op.args[-1]].dtype, op.dtype, args)

    def _scalar(self, vectors: Vectors, i: int) -> Register:
        op = self.program.ops[i]
        return vectors.constant(op.constant) if op.name == "const" else vectors.splat(self.values[i])

    def _outputs(self, current: Pass, kind: Kind) -> list[tuple[int, int]]:
        """The pass's outputs of one kind: each one's place among all the ports, and its operation."""
        program = self.program
        return [
            (len(program.inputs) + i, program.results[i]) for i in current.outputs if program.outputs[i].kind == kind
        ]

    def _is_block(self, i: int) -> bool:
        return self.program.ops[i].kind == Kind.BLOCK

    def _lanes_below(self, vectors: Vectors, limit: Register) -> Register:
        return vectors.compare("lt", _I32, vectors.lanes(), vectors.splat(self.f.let("i32", f"trunc {limit} to i32")))

    def _least(self, x: Register, y: Register) -> Register:
        return self.f.call("i64", "llvm.smin.i64", x, y)

    def _divide_up(self, x: Register, divisor: int) -> Register:
        return self.f.binary("udiv", self.f.binary("add", x, divisor - 1), divisor)
