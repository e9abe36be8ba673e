"""From a block program and its leaves' layouts to a kernel's operations.

A thread must hold all the codes of a byte. So a block is cut into as many parts as the narrowest codes have to a
byte, and each part into pieces of the tile's width. An ELEMENT value of the program is a list of pieces.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..blocks import REDUCTIONS, Kind, Layout, Op, Port, Program, UnsupportedError, identity
from ._builder import Builder, Value
from ._kernel import Access, Tile

MAX_BLOCK = 1024  # 32 elements to each thread of a warp. More would not stay in registers.
_PER_THREAD = 16  # Enough to keep many loads in flight and to spread the cost of a block's scales.


def choose_tile(program: Program, layouts: Sequence[Layout], *, narrow: bool) -> Tile:
    """The tile with the widest loads that every block's alignment allows. A narrow one is a power of two wide."""
    if program.block > MAX_BLOCK:
        raise UnsupportedError(
            f"The GPU kernels take blocks of up to {MAX_BLOCK} elements, not {program.block}. "
            "Pass a smaller block_size, or implementation='xla'."
        )
    parts = _parts(program)
    part = program.block // parts
    lanes = min(32, max(4, _power_of_two(program.block // _PER_THREAD)))
    widest = max(port.dtype.itemsize for port in program.inputs + program.outputs if port.kind == Kind.ELEMENT)
    vector = math.gcd(8, 16 // widest, part, _power_of_two(part // lanes))
    step = lanes * vector
    for layout in layouts:
        vector = 1 if layout.tail % parts else math.gcd(vector, layout.tail // parts)
    return Tile(lanes, vector, step if narrow else -(-part // step) * step)


def lower(
    program: Program,
    layouts: Sequence[Layout],
    tile: Tile,
    inputs: Sequence[tuple[int, ...]],
    outputs: Sequence[tuple[int, ...]],
) -> tuple[Op, ...]:
    """The operations of one tile. `inputs` and `outputs` give, for each port, each leaf's buffer."""
    builder = Builder()
    place = _Place(builder, program, layouts, tile)
    loaded = [place.read(port, buffers) for port, buffers in zip(program.inputs, inputs)]
    # A scale is read by all the threads of its block, and may be overwritten by any of them.
    builder.barrier()

    def pieces(value: list[Value]) -> list[Value]:
        return value * (len(place.pieces) // len(value))

    values: list[list[Value]] = []
    for op in program.ops:
        args = [values[i] for i in op.args]
        if op.name == "input":
            value = loaded[op.value]
        elif op.name == "const":
            value = [builder.constant(op.constant, op.dtype)]
        elif op.name == "start":
            value = [place.block * program.block - place.row * place.gap(1)]
        elif op.name == "lane":
            value = [piece.lane for piece in place.pieces]
        elif op.name in REDUCTIONS:
            kept = [builder.where(piece.exists, x, identity(op)) for piece, x in zip(place.pieces, pieces(args[0]))]
            folded = functools.reduce(functools.partial(builder.apply, REDUCTIONS[op.name]), kept)
            value = [builder.emit(op.name, [builder.lift(folded, kind=Kind.ELEMENT)], op.dtype, Kind.BLOCK)]
        else:
            each = zip(*map(pieces, args)) if op.kind == Kind.ELEMENT else zip(*args)
            value = [builder.compute(op, list(piece)) for piece in each]
        values.append(value)
    for port, buffers, result in zip(program.outputs, outputs, program.results):
        place.write(port, buffers, pieces(values[result]))
    return tuple(builder.ops)


class _Piece(NamedTuple):
    lane: Value  # Each element's position in its block.
    exists: Value | None  # Whether the block has such an element; None if every block has.


class _Place:
    """Where a tile's blocks are: in which leaf, row and column. It reads and writes them."""

    def __init__(self, builder: Builder, program: Program, layouts: Sequence[Layout], tile: Tile) -> None:
        self._builder, self._layouts, self._full, self._parts = builder, layouts, program.block, _parts(program)

        number = builder.emit("block", [], np.uint32, Kind.BLOCK)
        firsts = [0, *itertools.accumulate(tile.count(layout) * tile.blocks for layout in layouts[:-1])]
        self._reached = [number >= first for first in firsts[1:]]
        self._leaf = self._by_leaf(range(len(layouts)))
        self.block = number - self._by_leaf(firsts)
        counts = [layout.rows * layout.blocks_per_row for layout in layouts]
        self._live = self.block < self._by_leaf(counts) if any(count % tile.blocks for count in counts) else None

        self._ragged = any(layout.tail for layout in layouts)
        self.row, self._length = builder.lift(0), builder.lift(self._full)
        if self._ragged:
            per_row = self._by_leaf([layout.blocks_per_row for layout in layouts])
            self.row = self.block // per_row
            last = self.block + 1 >= (self.row + 1) * per_row
            self._length = builder.where(last, self._length - self.gap(1), self._length)

        self.pieces = []
        lane, part = builder.emit("lane", [], np.uint32, Kind.ELEMENT), self._bytes(self._parts)
        longest = self._full // self._parts
        for k, first in itertools.product(range(self._parts), range(0, longest, tile.width)):
            position = lane + first + (part * k if self._ragged else longest * k)
            in_part = lane + first < part if self._ragged or first + tile.width > longest else None
            in_block = position < self._length if self._ragged and k else None
            self.pieces.append(_Piece(position, builder.all(in_part, in_block)))

    def gap(self, per_byte: int) -> Value | int:
        """How many entries shorter a row's last block is than a full one."""
        tails = [layout.tail or self._full for layout in self._layouts]
        return self._by_leaf([(self._full - tail) // per_byte for tail in tails])

    def read(self, port: Port, buffers: tuple[int, ...]) -> list[Value]:
        if port.kind != Kind.ELEMENT:
            return [self._access(port, buffers)]
        if port.per_byte == 1:
            return [self._access(port, buffers, piece) for piece in self.pieces]
        bits, sharing = 8 // port.per_byte, len(self.pieces) // port.per_byte
        codes = []
        for i, piece in enumerate(self.pieces):
            if self._straddles(port):
                high, byte = self._nibble(piece)
                word = self._access(port, buffers, _Piece(byte, piece.exists)).astype(np.uint32)
                word = self._builder.where(high, word >> bits, word)
            else:
                word = self._access(port, buffers, self.pieces[i % sharing]).astype(np.uint32) >> i // sharing * bits
            codes.append((word & 2**bits - 1).astype(port.dtype))
        return codes

    def write(self, port: Port, buffers: tuple[int, ...], values: list[Value]) -> None:
        builder = self._builder
        if port.kind != Kind.ELEMENT:
            self._access(port, buffers, value=values[0])
        elif port.per_byte == 1:
            for piece, value in zip(self.pieces, values):
                self._access(port, buffers, piece, value)
        elif self._straddles(port):
            self._write_nibbles(port, buffers, values)
        else:
            bits, sharing = 8 // port.per_byte, len(self.pieces) // port.per_byte
            codes = [builder.where(piece.exists, _code(x), 0) for piece, x in zip(self.pieces, values)]
            for i in range(sharing):
                word = functools.reduce(Value.__add__, (code << k * bits for k, code in enumerate(codes[i::sharing])))
                self._access(port, buffers, self.pieces[i], word.astype(port.dtype))

    def _straddles(self, port: Port) -> bool:
        """Whether a short block's halves do not end where its quarters do, so that two threads share a byte."""
        return (port.per_byte, self._parts) == (2, 4) and any(layout.tail % 4 in (1, 2) for layout in self._layouts)

    def _nibble(self, piece: _Piece) -> tuple[Value, Value]:
        """Whether each element is in its byte's high half, and that byte's position."""
        high = piece.lane >= self._bytes(2)
        return high, self._builder.where(high, piece.lane - self._bytes(2), piece.lane)

    def _write_nibbles(self, port: Port, buffers: tuple[int, ...], values: list[Value]) -> None:
        builder = self._builder
        for piece, value in zip(self.pieces, values):
            low = builder.all(piece.exists, piece.lane < self._bytes(2))
            self._access(port, buffers, _Piece(piece.lane, low), value)
        builder.barrier()
        for piece, value in zip(self.pieces, values):
            high, byte = self._nibble(piece)
            shared = _Piece(byte, builder.all(piece.exists, high))
            word = self._access(port, buffers, shared).astype(np.uint32) | value.astype(np.uint32) << 4
            self._access(port, buffers, shared, word.astype(port.dtype))

    def _access(
        self, port: Port, buffers: tuple[int, ...], piece: _Piece | None = None, value: Value | None = None
    ) -> Value:
        """Loads, or stores if there is a value. Without a piece, the port has one entry to a block or to a leaf."""
        builder = self._builder
        if piece is not None:
            kind, stride, gap = Kind.ELEMENT, self._full // port.per_byte, self.gap(port.per_byte)
            offset, mask = piece.lane, builder.all(self._live, piece.exists)
        else:
            kind, stride, gap = Kind.BLOCK, int(port.kind == Kind.BLOCK), 0
            offset, mask = builder.lift(0), self._live if stride else None
        args = [builder.lift(x) for x in (self._leaf, self.block, self.row, gap)]
        args += [offset, builder.lift(mask or True, bool, kind)]
        if value is None:
            return builder.emit("load", args, port.dtype, kind, Access(buffers, stride))
        return builder.emit("store", [*args, builder.lift(value, kind=kind)], port.dtype, kind, Access(buffers, stride))

    def _bytes(self, per_byte: int) -> Value:
        """How many bytes the block's codes take."""
        return (self._length + (per_byte - 1)) >> per_byte.bit_length() - 1

    def _by_leaf(self, numbers: Sequence[int]) -> Value | int:
        chosen: Value | int = numbers[0]
        for reached, (before, number) in zip(self._reached, itertools.pairwise(numbers)):
            if number != before:
                chosen = self._builder.where(reached, number, chosen)
        return chosen


def _code(x: Value) -> Value:
    """A code as uint32. It fits its field, so the trip through uint8 that the program gives it can be left out."""
    source = Value(x.builder, x.op.args[0]) if x.op.name == "convert" else x
    return (source if source.op.dtype.kind in "iu" else x).astype(np.uint32)


def _parts(program: Program) -> int:
    return max(port.per_byte for port in program.inputs + program.outputs)


def _power_of_two(n: int) -> int:
    """The greatest one that is at most `n`, or 1."""
    return 1 << max(n.bit_length() - 1, 0)
