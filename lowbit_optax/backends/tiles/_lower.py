"""From a block program and its leaves' layouts to a kernel's operations.

A thread must hold all the codes of a byte. So a block is cut into as many parts as the narrowest codes have to a
byte, and each part into pieces of the tile's width. An ELEMENT value of the program is a list of pieces.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...blocks import REDUCTIONS, Kind, Layout, Op, Port, Program, UnsupportedError, identity
from ._builder import KernelBuilder, Value
from ._kernel import Access, Edges, Prefetch, Tile
from ._leaves import Found
from ._shortcuts import any_set, as_byte, compute, fold, shift_left

MAX_BLOCK = 1024  # 32 elements to each thread of a warp. More would not stay in registers.
_PER_THREAD = 16  # Enough to keep many loads in flight and to spread the cost of a block's scales.
_LOADS = 4  # From each array, by each thread. More of them would only make the code longer.
_AHEAD = 5 * 2**20  # bytes read by the tiles between one and the one that it prefetches for


def choose_tile(program: Program, layouts: Sequence[Layout], *, narrow: bool, widest: int = 8) -> Tile:
    """The tile with the widest loads that every block's alignment allows. A narrow one is a power of two wide."""
    if program.block > MAX_BLOCK:
        raise UnsupportedError(
            f"The GPU kernels take blocks of up to {MAX_BLOCK} elements, not {program.block}. "
            "Pass a smaller block_size, or implementation='xla'."
        )
    part = program.block // program.parts
    largest = max(port.dtype.itemsize for port in program.inputs + program.outputs if port.kind == Kind.ELEMENT)
    vector = math.gcd(widest, 16 // largest, part)
    for layout in layouts:
        vector = 1 if layout.tail % program.parts else math.gcd(vector, layout.tail // program.parts)
    per_thread = min(_PER_THREAD, _LOADS * vector)
    lanes = min(32, max(4, _power_of_two(program.block // per_thread)))
    vector = math.gcd(vector, _power_of_two(part // lanes))
    step = lanes * vector
    return Tile(lanes, vector, step if narrow else -(-part // step) * step)


def lower(
    program: Program,
    tile: Tile,
    edges: Edges,
    find: Callable[[KernelBuilder, Value, Tile], Found],
    inputs: Sequence[tuple[int, ...]],
    outputs: Sequence[tuple[int, ...]],
) -> tuple[Op, ...]:
    """The operations of one tile. `inputs` and `outputs` give, for each port, each leaf's buffer."""
    builder = KernelBuilder()
    place = _TilePosition(builder, program, tile, edges, find)
    loaded = [place.read(port, buffers) for port, buffers in zip(program.inputs, inputs)]
    place.prefetch()

    def pieces(value: list[Value]) -> list[Value]:
        return value * (len(place.pieces) // len(value))

    def evaluate(op: Op, args: list[list[Value]]) -> list[Value]:
        if op.name == "input":
            return loaded[op.value]
        if op.name == "const":
            return [builder.constant(op.constant, op.dtype)]
        if op.name == "start":
            return [place.block * program.block - place.row * place.gap(1)]
        if op.name == "lane":
            return place.lanes
        if op.name in REDUCTIONS:
            kept = [builder.where(piece.exists, x, identity(op)) for piece, x in zip(place.pieces, pieces(args[0]))]
            if op.name == "reduce_max" and tile.in_bytes and (shortcut := any_set(kept)):
                return [shortcut]
            folded = functools.reduce(functools.partial(fold, REDUCTIONS[op.name]), kept)
            return [builder.emit(op.name, [builder.lift(folded, kind=Kind.ELEMENT)], op.dtype, Kind.BLOCK)]
        each = zip(*map(pieces, args)) if op.kind == Kind.ELEMENT else zip(*args)
        return [compute(builder, op, list(piece), tile.in_bytes) for piece in each]

    values: dict[int, list[Value]] = {}
    cones = [_cone(program, result) for result in program.results]

    def turn(output: int) -> tuple[bool, bool]:
        """What waits for no reduction is written first, which frees its registers for the rest."""
        return program.outputs[output].kind == Kind.BLOCK, any(program.ops[i].name in REDUCTIONS for i in cones[output])

    for output in sorted(range(len(cones)), key=turn):
        for i in sorted(cones[output] - values.keys()):
            values[i] = evaluate(program.ops[i], [values[j] for j in program.ops[i].args])
        place.write(program.outputs[output], outputs[output], pieces(values[program.results[output]]))
    return builder.finish()


def _cone(program: Program, result: int) -> set[int]:
    """An operation and all that it needs."""
    cone = {result}
    for i in reversed(range(result + 1)):
        if i in cone:
            cone.update(program.ops[i].args)
    return cone


class _Piece(NamedTuple):
    lane: Value  # Each element's position in its block.
    exists: Value | None  # Whether the block has such an element; None if every block has.


class _TilePosition:
    """Where a tile's blocks are: in which leaf, row and column. It reads and writes them."""

    def __init__(
        self,
        builder: KernelBuilder,
        program: Program,
        tile: Tile,
        edges: Edges,
        find: Callable[[KernelBuilder, Value, Tile], Found],
    ) -> None:
        self._builder, self._tile, self._edges, self._has_waited = builder, tile, edges, False
        self._full, self._parts, self._ragged = program.block, program.parts, edges.ragged

        number = builder.emit("block", [], np.uint32, Kind.BLOCK)
        self._leaf, self._extent = find(builder, number, tile)
        self.block = number - self._extent.first
        self._live = self.block < self._extent.blocks if edges.padded else None

        self.row, self._length = builder.lift(0), builder.lift(self._full)
        if self._ragged:
            self.row = self.block // self._extent.per_row
            last = self.block + 1 >= (self.row + 1) * self._extent.per_row
            self._length = builder.where(last, self._length - self.gap(1), self._length)

        self.pieces, self.lanes = [], []
        lane, part = builder.emit("lane", [], np.uint32, Kind.ELEMENT), self._bytes(self._parts)
        longest = self._full // self._parts
        for k, first in itertools.product(range(self._parts), range(0, longest, tile.width)):
            offset = builder.lift(part * k if self._ragged else longest * k) + first
            position = lane + offset
            # The same, with what is known of each element at compile time as a term of its own.
            self.lanes.append((lane & 2**32 - tile.vector) + offset + (lane & tile.vector - 1))
            in_part = lane + first < part if self._ragged or first + tile.width > longest else None
            in_block = position < self._length if self._ragged and k else None
            self.pieces.append(_Piece(position, builder.all(in_part, in_block)))

    def gap(self, per_byte: int) -> Value | int:
        """How many entries shorter a row's last block is than a full one."""
        return self._extent.lack >> per_byte.bit_length() - 1 if self._ragged else 0

    def prefetch(self) -> None:
        """Starts a later tile's loads. Too few tiles fit on a card for their own loads to keep its memory busy."""
        builder = self._builder
        loads = [Value(builder, i) for i, op in enumerate(builder.ops) if op.name == "load" and op.value.stride]
        ahead = _AHEAD // max(sum({x.op.value: x.op.value.stride * x.op.dtype.itemsize for x in loads}.values()), 1)
        # At least half of the blocks are full, so this far from the end it stays inside the arrays.
        margin = (1 + self._ragged) * (ahead + 1) + self._tile.blocks
        if self._leaf == 0 and not (isinstance(self._extent.blocks, int) and self._extent.blocks <= margin):
            builder.emit("prefetch", loads, bool, Kind.BLOCK, Prefetch(ahead, margin))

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
                word = self._access(port, buffers, self.pieces[i % sharing]).astype(self._packed) >> i // sharing * bits
            codes.append((word & 2**bits - 1).astype(port.dtype))
        return codes

    def write(self, port: Port, buffers: tuple[int, ...], values: list[Value]) -> None:
        if port.kind != Kind.ELEMENT:
            self._end_reads()
            self._access(port, buffers, value=values[0])
        elif port.per_byte == 1:
            for piece, value in zip(self.pieces, values):
                self._access(port, buffers, piece, value)
        elif self._straddles(port):
            self._write_nibbles(port, buffers, values)
        else:
            bits, sharing = 8 // port.per_byte, len(self.pieces) // port.per_byte
            codes = [self._code(piece, x, bits) for piece, x in zip(self.pieces, values)]
            for i in range(sharing):
                word = functools.reduce(
                    Value.__or__, (shift_left(code, k * bits) for k, code in enumerate(codes[i::sharing]))
                )
                self._access(port, buffers, self.pieces[i], word.astype(port.dtype))

    def _end_reads(self) -> None:
        """Comes before a write to what other threads of the block read too."""
        if not self._has_waited:
            self._builder.barrier()
        self._has_waited = True

    def _straddles(self, port: Port) -> bool:
        return port.per_byte == 2 and self._edges.straddles

    @property
    def _packed(self) -> type:
        """The type in which codes are taken from a byte and put in one."""
        return np.uint8 if self._tile.in_bytes else np.uint32

    def _code(self, piece: _Piece, x: Value, bits: int) -> Value:
        """A code in that type. It fits its field, so the program's own conversion to uint8 can be left out."""
        if self._tile.in_bytes and piece.exists is None:
            return as_byte(x, bits)
        source = x.args[0] if x.op.name == "convert" and x.args[0].op.dtype.kind in "iu" else x
        return self._builder.where(piece.exists, source.astype(np.uint32), 0).astype(self._packed)

    def _nibble(self, piece: _Piece) -> tuple[Value, Value]:
        """Whether each element is in its byte's high half, and that byte's position."""
        high = piece.lane >= self._bytes(2)
        return high, self._builder.where(high, piece.lane - self._bytes(2), piece.lane)

    def _write_nibbles(self, port: Port, buffers: tuple[int, ...], values: list[Value]) -> None:
        builder = self._builder
        self._end_reads()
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


def _power_of_two(n: int) -> int:
    """The greatest one that is at most `n`, or 1."""
    return 1 << max(n.bit_length() - 1, 0)
