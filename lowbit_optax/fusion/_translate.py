"""Turns graph nodes into the few operations that block programs have."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..blocks import ELEMENTWISE, REDUCTIONS, Kind, Op, Port, Program
from ..dispatch import STRAIGHT_THROUGH
from ..formats import Codec, dither
from ._graph import Graph
from ._markers import Encoded, decode_p, encode_p, index_p, keep_p, lost_p, noise_p, through_p
from ._node import Node

F32, I32, U32, BOOL = map(np.dtype, (np.float32, np.int32, np.uint32, bool))
HALVES = {np.dtype(jnp.bfloat16), np.dtype(np.float16)}
_ARITHMETIC = {F32, I32, U32, BOOL, *HALVES}
_STORAGE = {*_ARITHMETIC, *map(np.dtype, (np.int8, np.uint8, np.int16, np.uint16))}
_IDENTITIES = {"broadcast_in_dim", "copy", "copy_p", "pvary", "reshard", "stop_gradient"}
_REWRITTEN = {"square", "integer_pow", "sign", "clamp", "is_finite", through_p.name}


def is_elementwise(graph: Graph, node: Node, broadcasts: bool = False) -> bool:
    """Whether a block program can compute `node`, given its scalar inputs and those of its own shape.

    With `broadcasts`, an input may also have length 1 along some axes.
    """
    if node.primitive in (index_p, lost_p, noise_p):
        return True
    if len(node.outputs) != 1 or node.effectful or graph.is_scalar(node.outputs[0]):
        return False
    name, result = node.name, graph.avals[node.outputs[0]]
    if name not in ELEMENTWISE.keys() | _IDENTITIES | _REWRITTEN | {"convert_element_type", "bitcast_convert_type"}:
        return False
    shapes = [graph.avals[value].shape for value in node.inputs if not graph.is_scalar(value)]
    if not all(shape == result.shape or (broadcasts and len(shape) == result.ndim) for shape in shapes):
        return False
    if (axes := list(node.params.get("broadcast_dimensions", ()))) != sorted(axes):
        return False
    dtypes = [graph.avals[value].dtype for value in node.inputs]
    if name == "convert_element_type" or name in _IDENTITIES:
        # XLA saturates a float that is out of an integer's range, and kernels need not. Formats stay in range.
        truncates = jnp.issubdtype(dtypes[0], np.floating) and jnp.issubdtype(result.dtype, np.integer)
        return {*dtypes, result.dtype} <= _STORAGE and (not truncates or _is_clamped(graph, node.inputs[0]))
    if name == "bitcast_convert_type":
        return {*dtypes, result.dtype} <= {F32, I32, U32}
    if name == "select_n":
        return len(dtypes) == 3 and dtypes[0] == BOOL and result.dtype in _ARITHMETIC
    if name.startswith("shift"):  # XLA defines a shift by the whole width or more, and hardware does not.
        return result.dtype in (I32, U32) and graph.fill(node.inputs[1]) in range(32)
    if name == "round" and node.params["rounding_method"] != lax.RoundingMethod.TO_NEAREST_EVEN:
        return False
    if name in ("and", "or", "xor", "not"):
        return result.dtype in _ARITHMETIC
    return set(dtypes) <= ({F32, *HALVES} if name == "div" or name in _REWRITTEN else _ARITHMETIC - {BOOL})


def _is_clamped(graph: Graph, value: int) -> bool:
    node = graph.producer(value)
    bounds = [graph.fill(bound, fixed=True) for bound in node.inputs[::2]] if node and node.name == "clamp" else [None]
    return all(bound is not None and -128 <= bound <= 127 for bound in bounds)


class ProgramBuilder:
    """Collects operations, each once, and finishes them as a program."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._positions: dict[Op, int] = {}
        self._ports: list[tuple[Port, Any]] = []

    def input(self, port: Port, source: Any) -> int:
        if (port, source) not in self._ports:
            self._ports.append((port, source))
        return self._append(Op("input", (), port.dtype, port.kind, self._ports.index((port, source))))

    def constant(self, value: Any, dtype: np.dtype) -> int:
        if dtype in HALVES:
            return self.convert(self.constant(np.asarray(value, dtype), F32), dtype)
        return self._append(Op("const", (), dtype, Kind.SCALAR, np.asarray(value).astype(dtype).tobytes()))

    def convert(self, x: int, dtype: np.dtype) -> int:
        """Back ends convert the narrow types only to and from their 32-bit kin."""
        source = self.ops[x].dtype
        if source == dtype:
            return x
        if dtype == BOOL:
            x = self.convert(x, _widened(source))
            return self.op("ne", [x, self.constant(0, self.ops[x].dtype)], BOOL)
        for kin in (_widened(source), _widened(dtype), dtype):
            if self.ops[x].dtype != kin:
                x = self.op("convert", [x], kin)
        return x

    def op(self, name: str, args: Sequence[int], dtype: np.dtype | None = None) -> int:
        kind = Kind.BLOCK if name in REDUCTIONS else max(self.ops[i].kind for i in args)
        return self._append(Op(name, tuple(args), self.ops[args[-1]].dtype if dtype is None else dtype, kind))

    def translate(self, graph: Graph, node: Node, args: Sequence[int]) -> Sequence[int]:
        """The operations that give `node`'s outputs."""
        if node.primitive is index_p:
            start, lane = Op("start", (), U32, Kind.BLOCK), Op("lane", (), U32, Kind.ELEMENT)
            return [self.op("add", [self._append(start), self._append(lane)])]
        if node.primitive in (decode_p, encode_p, lost_p, noise_p):
            return self._inline(_body(node.primitive, node.params.get("codec"), node.params.get("position")), args)
        dtype = graph.avals[node.outputs[0]].dtype
        if node.primitive is keep_p:
            which, *choices = args
            return [
                self.convert(self.op("select_n", [which, *(self.convert(x, _widened(dtype)) for x in choices)]), dtype)
            ]
        if node.primitive is through_p:
            return [self._straight_through(*args)]
        if node.name == "stop_gradient" and jnp.issubdtype(dtype, np.floating):
            return [self.convert(self._stop_gradient(self.convert(args[0], F32)), dtype)]
        if node.name in _IDENTITIES or node.name == "convert_element_type":
            return [self.convert(args[0], dtype)]
        if node.name == "bitcast_convert_type":
            return [self.op("bitcast", args, dtype)]
        args = [self.convert(x, F32) if self.ops[x].dtype in HALVES else x for x in args]
        return [self.convert(self._arithmetic(node, args, F32 if dtype in HALVES else dtype), dtype)]

    def finish(self, block: int, results: Sequence[tuple[int, Port, Any]]) -> tuple[Program, list[Any]]:
        """The program for (operation, port, source that it replaces) triples, and the sources of its inputs."""
        live = {result for result, _, _ in results}
        for position in reversed(range(len(self.ops))):
            if position in live:
                live.update(self.ops[position].args)
        renumbered = {old: new for new, old in enumerate(sorted(live))}
        ops, inputs = [], []
        for op in map(self.ops.__getitem__, renumbered):
            if op.name == "input":
                inputs.append(self._ports[op.value])
            value = len(inputs) - 1 if op.name == "input" else op.value
            ops.append(Op(op.name, tuple(renumbered[i] for i in op.args), op.dtype, op.kind, value))
        aliases = {inputs.index((port, old)): i for i, (_, port, old) in enumerate(results) if (port, old) in inputs}
        program = Program(
            block,
            tuple(port for port, _ in inputs),
            tuple(port for _, port, _ in results),
            tuple(ops),
            tuple(renumbered[result] for result, _, _ in results),
            tuple(aliases.items()),
        )
        return program, [source for _, source in inputs]

    def _append(self, op: Op) -> int:
        position = self._positions.setdefault(op, len(self.ops))
        if position == len(self.ops):
            self.ops.append(op)
        return position

    def _inline(self, graph: Graph, args: Sequence[int]) -> list[int]:
        values = dict(zip(graph.inputs, args, strict=True))
        values.update({value: self.constant(x, graph.avals[value].dtype) for value, x in graph.literals.items()})
        for node in graph.nodes:
            values.update(zip(node.outputs, self.translate(graph, node, [values[value] for value in node.inputs])))
        return [values[value] for value in graph.outputs]

    def _arithmetic(self, node: Node, args: Sequence[int], dtype: np.dtype) -> int:
        x = args[0]
        match node.name:
            case "square":
                return self._power(x, 2)
            case "integer_pow":
                return self._power(x, node.params["y"])
            case "clamp":
                return self.op("min", [self.op("max", [args[1], x]), args[2]])
            case "is_finite":
                return self.op("lt", [self.op("abs", [x]), self.constant(np.inf, F32)], BOOL)
            case "sign":
                zero, result = self.constant(0, dtype), self._stop_gradient(x)
                for test, sign in (("gt", 1), ("lt", -1)):
                    result = self.op("select_n", [self.op(test, [x, zero], BOOL), result, self.constant(sign, dtype)])
                return result
            case "div" if self.ops[x].kind == Kind.ELEMENT and self.ops[args[1]].kind == Kind.SCALAR:
                return self.op("mul", [x, self._power(args[1], -1)])  # one division in place of one per element
        if node.name not in ELEMENTWISE and node.name not in REDUCTIONS:
            raise NotImplementedError(f"A format uses {node.name!r}, which block programs do not have.")
        return self.op(node.name, args, dtype)

    def _stop_gradient(self, x: int) -> int:
        """Integers have no derivative, and a view of the bits costs nothing."""
        return self.op("bitcast", [self.op("bitcast", [x], I32)], F32)

    def _straight_through(self, value: int, like: int) -> int:
        """A choice that compilers fold away. `launch` differentiates the other side of it."""
        args = self.constant(False, BOOL), value, like
        return self._append(Op("select_n", args, F32, max(self.ops[i].kind for i in args), STRAIGHT_THROUGH))

    def _power(self, x: int, exponent: int) -> int:
        if exponent <= 0:
            one = self.constant(1, self.ops[x].dtype)
            return self.op("div", [one, self._power(x, -exponent)]) if exponent else one
        if exponent == 1:
            return x
        return self.op("mul", [self._power(x, exponent // 2), self._power(x, exponent - exponent // 2)])


def _widened(dtype: np.dtype) -> np.dtype:
    return F32 if dtype in HALVES else dtype if dtype.itemsize == 4 else I32


@functools.cache
def _body(marker: Any, codec: Codec | None, moment: int) -> Graph:
    """What a marker computes on one block."""

    def block(dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((8,), dtype)

    position = block(U32), jax.ShapeDtypeStruct((), U32), jax.ShapeDtypeStruct((), U32)
    if codec is None:
        return Graph(jax.make_jaxpr(dither)(*position))
    formats = codec.formats
    scales = [jax.ShapeDtypeStruct((), I32) if format.scaled else None for format in formats]

    def decode(codes: list[jax.Array], scales: Any) -> Any:
        return codec.decode([x.astype(I32) if jnp.issubdtype(x.dtype, np.integer) else x for x in codes], scales)

    def encode(index: jax.Array, step: jax.Array, salt: jax.Array, values: Any, scales: Any) -> Any:
        codes, scales = codec.encode(values, scales, index, step, salt)
        return Encoded([x.astype(format.dtype) for x, format in zip(codes, formats)], scales).arrays

    def lost(index: jax.Array, step: jax.Array, salt: jax.Array, values: Any, scales: Any) -> jax.Array:
        return codec.lost(moment, values, scales, index, step, salt)

    if marker is decode_p:
        return Graph(jax.make_jaxpr(decode)([block(format.dtype) for format in formats], scales))
    return Graph(
        jax.make_jaxpr(encode if marker is encode_p else lost)(*position, [block(F32) for _ in formats], scales)
    )
