"""Runs a function's block programs on CPU tensors by their addresses, so that nothing is imported or copied back.

The function is compiled once, inside a loop over the rows of a table of addresses. One call therefore serves any number
of parameters of one shape, whichever of them have gradients.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import fusion
from ...backends import cpu
from ...blocks import Kind, Layout, Leaf, Op, Port, Program, UnsupportedError
from ._places import Place, is_at

_TABLE_SIZE = 2048  # addresses in one call
_BYTES = Port(Kind.ELEMENT, np.dtype(np.uint8))
_COPY = Program(1024, (_BYTES,), (_BYTES,), (Op("input", (), _BYTES.dtype, _BYTES.kind, 0),), (0,), ())

Slot = tuple[int, int]


class InPlace:
    """A graph of tensors and then `numbers` floats, whose outputs overwrite the leading tensors.

    Raises:
        UnsupportedError: If the graph asks for another back end, or this processor has no CPU kernel.
    """

    def __init__(self, graph: fusion.Graph, plan: fusion.Schedule, numbers: int) -> None:
        launches = [step for step in plan.steps if isinstance(step, fusion.Launch)]
        if plan.fetched or any(launch.implementation not in (None, "cpu") for launch in launches):
            raise UnsupportedError("Only the CPU kernel takes addresses.")

        def run(count: jax.Array, table: jax.Array, rows: jax.Array) -> jax.Array:
            # Handing each row back keeps its calls alive. Declaring a side effect would cost JAX's fast dispatch.
            return lax.fori_loop(
                0, count, lambda i, t: t.at[i].set(_RowTracer(graph, plan, t[i], rows[i]).finish()), table
            )

        width = len(graph.inputs) - numbers
        self._shape = max(_TABLE_SIZE // width, 1), width, numbers
        self._run, self._host = jax.jit(run), jax.local_devices(backend="cpu")[0]
        # This compiles it, so that a refusal comes before any tensor is written.
        self._call(np.zeros((0, width)), np.zeros((0, numbers)))

    def __call__(self, addresses: np.ndarray, numbers: np.ndarray) -> None:
        """Runs once for each row of addresses. Their tensors must be contiguous and of the types compiled for."""
        most, width, count = self._shape
        addresses, numbers = addresses.reshape(-1, width), numbers.reshape(-1, count)
        for first in range(0, len(addresses), most):
            self._call(addresses[first : first + most], numbers[first : first + most])

    def _call(self, addresses: np.ndarray, numbers: np.ndarray) -> None:
        most, width, count = self._shape
        table, rows = np.zeros((most, width), np.uint64), np.zeros((most, count), np.float32)
        table[: len(addresses)], rows[: len(addresses)] = addresses, numbers
        with jax.default_device(self._host):
            done = self._run(np.int32(len(addresses)), table.view(np.uint32), rows)
        np.asarray(done)  # Unlike block_until_ready, Ctrl-C cannot end this wait and free tensors that are in use.


class _RowTracer(fusion.Executor):
    """Traces one row's work. Each kernel call takes the addresses and hands them on, which fixes their order."""

    def __init__(self, graph: fusion.Graph, plan: fusion.Schedule, addresses: jax.Array, numbers: jax.Array) -> None:
        self.addresses = addresses
        self._tensors = [Place.of(slot, graph.avals[value]) for slot, value in enumerate(graph.inputs[: -len(numbers)])]
        self._loaded: dict[Place, jax.Array] = {}
        super().__init__(graph, plan, [*self._tensors, *numbers, *graph.captured.values()])

    def finish(self) -> jax.Array:
        self._load([tensor for tensor in self._tensors if tensor.size == 1])  # in one call
        left = [(old, new) for old, new in zip(self._tensors, self.run()) if not is_at(new, old)]
        arguments = [jnp.asarray(new, old.dtype) for (old, _), new in zip(left, self._load([x for _, x in left]))]
        ports = [[(cpu.ARGUMENT, 1 + i), (cpu.ADDRESS, old.slot)] for i, (old, _) in enumerate(left)]
        self._call(_COPY, [_bytes(old) for old, _ in left], ports, arguments, [])
        return self.addresses

    def compute(self, node: fusion.Node, args: Sequence[Any]) -> Sequence[Any]:
        return super().compute(node, self._load(args))

    def fill(self, port: Port, layout: Layout, array: Any) -> Any:
        if isinstance(array, Place) and array.size == math.prod(port.shape(layout)):
            return array
        return super().fill(port, layout, jnp.asarray(self._load([array])[0], port.dtype))

    def launch(self, step: fusion.Launch, leaves: Sequence[Leaf]) -> list[list[Any]]:
        program = step.program
        layouts = [program.cut(leaf.layout) for leaf in leaves]
        arguments: list[jax.Array] = []
        results: list[jax.ShapeDtypeStruct] = []

        def slot(x: Any, source: int, passed: list[Any]) -> Slot:
            if isinstance(x, Place):
                return cpu.ADDRESS, x.slot
            passed.append(x)
            return source, len(passed)

        def output(member: fusion.Member, layout: Layout, number: int) -> Any:
            port, position = program.outputs[number], self.overwritable(step, member, number)
            if position is None:
                return jax.ShapeDtypeStruct(port.shape(layout), port.dtype)
            return self._tensors[position].overwritten()

        outputs = [[output(*pair, i) for i in range(len(program.outputs))] for pair in zip(step.members, layouts)]
        ports = [
            [slot(x, cpu.ARGUMENT, arguments) for x in leaf.operands] + [slot(x, cpu.RESULT, results) for x in written]
            for leaf, written in zip(leaves, outputs)
        ]
        arrays = iter(self._call(program, layouts, ports, arguments, results))
        return [[x if isinstance(x, Place) else next(arrays) for x in written] for written in outputs]

    def _load(self, arrays: Sequence[Any]) -> list[Any]:
        """The arrays as XLA's, with copies of those that only torch holds."""
        wanted = list(dict.fromkeys(x for x in arrays if isinstance(x, Place) and x not in self._loaded))
        ports = [[(cpu.ADDRESS, x.slot), (cpu.RESULT, 1 + i)] for i, x in enumerate(wanted)]
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in wanted]
        self._loaded.update(zip(wanted, self._call(_COPY, list(map(_bytes, wanted)), ports, [], types)))
        return [self._loaded[x] if isinstance(x, Place) else x for x in arrays]

    def _call(
        self, program: Program, layouts: list[Layout], ports: list[list[Slot]], arguments: list[Any], results: list[Any]
    ) -> list[jax.Array]:
        if not layouts:
            return []
        target, table = cpu.prepare(program, layouts, ports)
        handed_on = jax.ShapeDtypeStruct(self.addresses.shape, self.addresses.dtype)
        call = jax.ffi.ffi_call(target, [handed_on, *results], input_output_aliases={0: 0})
        self.addresses, *arrays = call(self.addresses, *arguments, table=table)
        return arrays


def _bytes(place: Place) -> Layout:
    return Layout((place.size * place.dtype.itemsize,), 1, _COPY.block)
