"""Runs a function's block programs on CPU tensors by their addresses, so that nothing is imported or copied back.

The function is compiled once, inside a loop over the rows of a table of addresses. One call therefore serves any number
of parameters of one shape, whichever of them have gradients.
"""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from .. import cpu, fusion
from ..blocks import REDUCTIONS, Kind, Layout, Op, Port, Program, UnsupportedError
from ._tensors import Spec, on_host

_TABLE_SIZE = 2048  # addresses in one call
_BYTES = Port(Kind.ELEMENT, np.dtype(np.uint8))
_COPY = Program(1024, (_BYTES,), (_BYTES,), (Op("input", (), _BYTES.dtype, _BYTES.kind, 0),), (0,), ())

Slot = tuple[int, int]


class InPlace:
    """`function(arrays, numbers)`, whose results overwrite the leading arrays.

    Raises:
        UnsupportedError: If the function asks for another back end, or this processor has no CPU kernel.
    """

    def __init__(self, function: Callable[..., Any], specs: Sequence[Spec], numbers: int) -> None:
        row = jax.ShapeDtypeStruct((numbers,), np.float32)
        graph, _, _ = fusion.trace(function)([spec.struct for spec in specs], row)
        plan = fusion.schedule(graph, fusion.Memory(spare=frozenset(graph.inputs), in_kernels=True))
        launches = [step for step in plan.steps if isinstance(step, fusion.Launch)]
        if plan.fetched or any(launch.implementation not in (None, "cpu") for launch in launches):
            raise UnsupportedError("Only the CPU kernel takes addresses.")

        def run(count: jax.Array, table: jax.Array, rows: jax.Array) -> jax.Array:
            # Handing each row back keeps its calls alive. Declaring a side effect would cost JAX's fast dispatch.
            return lax.fori_loop(0, count, lambda i, t: t.at[i].set(_Run(graph, plan, t[i], rows[i]).finish()), table)

        self._shape = max(_TABLE_SIZE // len(specs), 1), len(specs), numbers
        self._run = jax.jit(run)
        self._call([], [])  # compiles it, so that a refusal comes before any tensor is written

    def __call__(self, tensors: Sequence[Sequence[torch.Tensor]], numbers: Sequence[Sequence[float]]) -> None:
        """Runs once for each row of `tensors`, which must be contiguous and of the types that were compiled for."""
        most = self._shape[0]
        for first in range(0, len(tensors), most):
            self._call(tensors[first : first + most], numbers[first : first + most])

    def _call(self, tensors: Sequence[Sequence[torch.Tensor]], numbers: Sequence[Sequence[float]]) -> None:
        most, width, count = self._shape
        table, rows = np.zeros((most, width), np.uint64), np.zeros((most, count), np.float32)
        if tensors:
            table[: len(tensors)] = [list(map(torch.Tensor.data_ptr, row)) for row in tensors]
            rows[: len(tensors)] = numbers
        with on_host():
            done = self._run(np.int32(len(tensors)), table.view(np.uint32), rows)
        np.asarray(done)  # Unlike block_until_ready, Ctrl-C cannot end this wait and free tensors that are in use.


class _Run:
    """Traces one row's work. Each kernel call takes the addresses and hands them on, which fixes their order.

    Attributes:
        slots: The values that are in torch's memory, and the position of each one's address.
        values: The values that XLA holds.
    """

    def __init__(self, graph: fusion.Graph, plan: fusion.Schedule, addresses: jax.Array, numbers: jax.Array) -> None:
        self.graph, self.plan, self.addresses = graph, plan, addresses
        self.slots = {value: slot for slot, value in enumerate(graph.inputs[:-1])}
        self.targets = {value: slot for slot, value in enumerate(graph.outputs)}
        self.values = {**graph.literals, **graph.captured, graph.inputs[-1]: numbers}
        self.reads = collections.Counter([*graph.outputs, *(value for step in plan.steps for value in _inputs(step))])

    def finish(self) -> jax.Array:
        self._load(filter(self.graph.is_scalar, self.graph.inputs))
        for step in self.plan.steps:
            if isinstance(step, fusion.Launch):
                self._launch(step)
            else:
                self._load(step.inputs)
                fusion.execute(self.graph, self.plan._replace(steps=[step]), self.values)
            self.reads.subtract(_inputs(step))
        left = {slot: value for slot, value in enumerate(self.graph.outputs) if self.slots.get(value) != slot}
        self._load(left.values())
        arguments = [jnp.asarray(self.values[value], self.graph.avals[value].dtype) for value in left.values()]
        ports = [[(cpu.ARGUMENT, 1 + i), (cpu.ADDRESS, slot)] for i, slot in enumerate(left)]
        self._call(_COPY, list(map(self._bytes, left.values())), ports, arguments, [])
        return self.addresses

    def _load(self, values: Iterable[int]) -> None:
        """Copies to XLA those of `values` that only torch holds."""
        wanted = [value for value in dict.fromkeys(values) if value not in self.values]
        ports = [[(cpu.ADDRESS, self.slots[value]), (cpu.RESULT, 1 + i)] for i, value in enumerate(wanted)]
        types = [jax.ShapeDtypeStruct(self.graph.avals[v].shape, self.graph.avals[v].dtype) for v in wanted]
        self.values.update(zip(wanted, self._call(_COPY, list(map(self._bytes, wanted)), ports, [], types)))

    def _launch(self, launch: fusion.Launch) -> None:
        program = launch.program
        arguments: list[Any] = []
        results: dict[int, jax.ShapeDtypeStruct] = {}
        ports, layouts = [], []
        for member in launch.members:
            layout = program.cut(member.layout)
            row: list[Slot] = []
            for value, port in zip(member.inputs, program.inputs):
                if value in self.slots and self.graph.avals[value].size == math.prod(port.shape(layout)):
                    row.append((cpu.ADDRESS, self.slots[value]))
                    continue
                self._load([value])
                arguments.append(fusion.fill(port, member.layout, jnp.asarray(self.values[value], port.dtype)))
                row.append((cpu.ARGUMENT, len(arguments)))
            for position, (value, port) in enumerate(zip(member.outputs, program.outputs)):
                if self._may_overwrite(program, member, position):
                    self.slots[value] = self.targets[value]
                else:
                    results[value] = jax.ShapeDtypeStruct(port.shape(layout), port.dtype)
                row.append((cpu.ADDRESS, self.slots[value]) if value in self.slots else (cpu.RESULT, len(results)))
            ports.append(row)
            layouts.append(layout)
        for value, array in zip(results, self._call(program, layouts, ports, arguments, list(results.values()))):
            self.values[value] = fusion.finish(self.graph, value, array)

    def _may_overwrite(self, program: Program, member: fusion.Member, output: int) -> bool:
        """Whether an output can go straight to its tensor, since nothing else will read what is there."""
        value = member.outputs[output]
        if value not in self.targets or self.graph.nodes[self.graph.producers[value]].name in REDUCTIONS:
            return False
        old = self.graph.inputs[self.targets[value]]
        is_aliased = old in member.inputs and (member.inputs.index(old), output) in program.aliases
        return self.reads[old] == is_aliased

    def _bytes(self, value: int) -> Layout:
        aval = self.graph.avals[value]
        return Layout((math.prod(aval.shape) * aval.dtype.itemsize,), 1, _COPY.block)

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


def _inputs(step: fusion.Node | fusion.Launch) -> Sequence[int]:
    if isinstance(step, fusion.Launch):
        return [value for member in step.members for value in member.inputs]
    return step.inputs
