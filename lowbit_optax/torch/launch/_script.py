"""Turns one parameter's step into kernel calls alone, which need neither XLA nor a wait for the device.

What a schedule leaves to XLA is put off until a kernel needs it, and then becomes a block program of its own. Counts,
bias corrections and trust ratios are thus computed on the device, by a small kernel that writes them into the large
kernel's row of the table.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ... import fusion
from ...backends import tiles
from ...blocks import REDUCTIONS, TRANSCENDENTAL, Kind, Layout, Leaf, Op, Port, Program, UnsupportedError, hoist_scalars
from ._places import Place, is_at

WORD = 8  # bytes
FRAME, SCRATCH = -2, -1  # The slots of a run's own part of the table, and of its temporary memory.
_ALIGNMENT = 16
_SCALAR = Layout((1,), 1, 8)
_BLOCK = 512  # for programs that are made here


class Call(NamedTuple):
    """A program's run on one leaf.

    Attributes:
        row: Where its row begins in the frame, in words.
        places: For each column of a port, the array that it points to, or None if the word is a value.
    """

    program: Program
    layout: Layout
    row: int
    places: Sequence[Place | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Script:
    """The calls of one step, in order.

    Attributes:
        tensors: How many tensors it takes.
        numbers: How many floats it takes.
        words: The length of the frame, which holds the step's numbers and then each call's row.
        scratch: The bytes of temporary memory.
    """

    calls: Sequence[Call]
    tensors: int
    numbers: int
    words: int
    scratch: int

    @classmethod
    def of(cls, graph: fusion.Graph, plan: fusion.Schedule, numbers: int) -> "Script":
        """For a graph whose inputs are tensors and then `numbers` floats, and whose outputs replace the first ones.

        Raises:
            UnsupportedError: If any of it needs XLA.
        """
        return _Recorder(graph, plan, numbers).finish()

    def resized(self, shape: tuple[int, ...]) -> "Script":
        """The same for a parameter of another shape. It must use no scratch, and no array of another size."""
        calls = [
            call._replace(layout=call.program.cut(Layout.of(shape, call.layout.block)))
            if call.layout.size > 1
            else call
            for call in self.calls
        ]
        return dataclasses.replace(self, calls=calls)


@dataclasses.dataclass(frozen=True, eq=False)
class _Deferred:
    """The output of a node, or of a program's operation, that has yet to be computed."""

    node: fusion.Node | Op
    args: Sequence[Any]
    size: int
    dtype: np.dtype


class _Recorder(fusion.Executor):
    def __init__(self, graph: fusion.Graph, plan: fusion.Schedule, numbers: int) -> None:
        if graph.captured or plan.fetched:
            raise UnsupportedError("The rule holds arrays of JAX's.")
        self._tensors = [Place.of(slot, graph.avals[value]) for slot, value in enumerate(graph.inputs[:-numbers])]
        self._overwritten: set[int] = set()
        self._calls: list[Call] = []
        self._numbers, self._words, self._scratch = numbers, numbers, 0
        super().__init__(graph, plan, [*self._tensors, *(_in_frame(i, np.float32) for i in range(numbers))])
        self.values |= {value: np.asarray(x, graph.avals[value].dtype) for value, x in graph.literals.items()}

    def finish(self) -> Script:
        left = [(new, old) for old, new in zip(self._tensors, self.run()) if not is_at(new, old)]
        # Scalars go last, since the rest may be computed from their old values.
        for size in sorted({old.size for _, old in left}, reverse=True):
            self._assign([(new, old) for new, old in left if old.size == size])
        return Script(self._calls, len(self._tensors), self._numbers, self._words, self._scratch)

    def compute(self, node: fusion.Node, args: Sequence[Any]) -> Sequence[Any]:
        graph = self.graph
        if node.name == "decode":  # of float32 state
            return args[: len(node.outputs)]
        if all(map(graph.is_scalar, node.inputs + node.outputs)):
            if node.name in (*REDUCTIONS, "reshape", "squeeze"):
                return args[:1]
        elif node.name in REDUCTIONS and graph.is_scalar(node.outputs[0]):
            return [self._reduce(node.name, args[0], graph.avals[node.outputs[0]].dtype)]
        elif not fusion.is_elementwise(graph, node):
            raise UnsupportedError(f"Kernels have no {node.name!r}.")
        return [_Deferred(node, args, graph.avals[node.outputs[0]].size, graph.avals[node.outputs[0]].dtype)]

    def fill(self, port: Port, layout: Layout, array: Any) -> Any:
        is_whole = isinstance(array, Place) and array.size == math.prod(port.shape(layout)) and not port.rows
        if port.kind != Kind.SCALAR and not is_whole:
            raise UnsupportedError("A kernel's operand has to be broadcast.")
        return array

    def launch(self, step: fusion.Launch, leaves: Sequence[Leaf]) -> list[list[Place]]:
        if step.program.block > tiles.MAX_BLOCK:
            raise UnsupportedError("The blocks are too long for registers.")
        results = []
        for member, (layout, operands) in zip(step.members, leaves):
            positions = [self.overwritable(step, member, i) for i in range(len(member.outputs))]
            outputs = [
                self._temporary(port, layout) if position is None else self._tensors[position]
                for port, position in zip(step.program.outputs, positions)
            ]
            program, operands = hoist_scalars(step.program, operands, _defer)
            results.append(self._call(program, layout, operands, outputs))
        return results

    def _reduce(self, name: str, array: Any, dtype: np.dtype) -> Place:
        """Block by block and then again, in an order that is the same on every replica."""
        port = Port(Kind.BLOCK, dtype)
        while array.size > 1:
            layout = Layout((array.size,), 1, _BLOCK)
            outputs = [(array, self._temporary(port, layout))]
            (array,) = self._evaluate(outputs, layout, port.kind, lambda builder, x: builder.op(name, [x]))
        return array

    def _assign(self, pairs: Sequence[tuple[Any, Place]]) -> None:
        """Writes arrays of one size to their places."""
        size = pairs[0][1].size
        self._evaluate(pairs, Layout((size,), 1, _BLOCK) if size > 1 else _SCALAR, Kind.ELEMENT, lambda _, x: x)

    def _evaluate(
        self,
        pairs: Sequence[tuple[Any, Place]],
        layout: Layout,
        kind: Kind,
        last: Callable[[fusion.ProgramBuilder, int], int],
    ) -> list[Place]:
        """Calls a new program that computes each array, applies `last` to it, and writes that to its place."""
        builder = fusion.ProgramBuilder()
        known: dict[_Deferred, int] = {}

        def operand(x: Any) -> int:
            if not isinstance(x, Place | _Deferred):
                return builder.constant(x, x.dtype)
            if x.size != layout.size:
                return builder.input(Port(Kind.SCALAR, x.dtype), x)
            if isinstance(x, Place):
                return builder.input(Port(Kind.ELEMENT, x.dtype), x)
            if x not in known:
                known[x] = self._translate(builder, x.node, list(map(operand, x.args)))
            return known[x]

        results = [(last(builder, operand(x)), Port(kind, place.dtype), None) for x, place in pairs]
        program, operands = builder.finish(layout.block, results)
        return self._call(program, layout, operands, [place for _, place in pairs])

    def _translate(self, builder: fusion.ProgramBuilder, node: fusion.Node | Op, args: Sequence[int]) -> int:
        if isinstance(node, Op):
            return builder.op(node.name, args, node.dtype)
        if node.name in TRANSCENDENTAL:
            return builder.op(node.name, [builder.convert(x, np.dtype(np.float32)) for x in args])
        return builder.translate(self.graph, node, args)[0]

    def _call(self, program: Program, layout: Layout, operands: Sequence[Any], outputs: Sequence[Place]) -> list[Place]:
        for x in operands:
            if isinstance(x, Place) and x.slot in self._overwritten and not x.is_new:
                raise UnsupportedError("A tensor is read after it has been overwritten.")
        written = list(zip(program.outputs, outputs))
        read = [(port, x if isinstance(x, Place) else None) for port, x in zip(program.inputs, operands)]
        aliases = tuple((i, written.index(pair)) for i, pair in enumerate(read) if pair in written)
        program = dataclasses.replace(program, aliases=aliases)
        places = [None if port.kind == Kind.SCALAR else x for port, x in zip(program.inputs, operands)]
        places += [outputs[i] for i in tiles.fresh_outputs(program)]
        row, self._words = self._words, self._words + tiles.FIRST_PORT + len(places)
        if scalars := [
            (x, _in_frame(row + tiles.FIRST_PORT + column, port.dtype))
            for column, (port, x) in enumerate(zip(program.inputs, operands))
            if port.kind == Kind.SCALAR
        ]:
            self._assign(scalars)
        self._calls.append(Call(program, program.cut(layout), row, places))
        self._overwritten.update(place.slot for place in outputs if place.slot >= 0)
        return [place.overwritten() for place in outputs]

    def _temporary(self, port: Port, layout: Layout) -> Place:
        if port.kind == Kind.ELEMENT:
            raise UnsupportedError("The step needs a temporary array of the parameter's size.")
        place = Place(SCRATCH, port.shape(layout), port.dtype, self._scratch)
        self._scratch += -(-place.size * place.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        return place


def _defer(op: Op, args: Sequence[Any]) -> Any:
    return op.constant if op.name == "const" else _Deferred(op, args, 1, op.dtype)


def _in_frame(word: int, dtype: DTypeLike) -> Place:
    return Place(FRAME, (), np.dtype(dtype), word * WORD)
