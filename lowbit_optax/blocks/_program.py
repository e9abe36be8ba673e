"""The block program: straight-line arithmetic on one block, with no shapes in it."""

import dataclasses
import enum
import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ._layout import Layout

# Arithmetic is on float32, int32, uint32 and bool. Other types are only loaded, converted and stored.
ELEMENTWISE: dict[str, Callable[..., jax.Array]] = {
    "add": lax.add,
    "sub": lax.sub,
    "mul": lax.mul,
    "div": lax.div,
    "neg": lax.neg,
    "abs": lax.abs,
    "max": lax.max,
    "min": lax.min,
    "sqrt": lax.sqrt,
    "rsqrt": lax.rsqrt,
    "round": functools.partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
    "eq": lax.eq,
    "ne": lax.ne,
    "lt": lax.lt,
    "le": lax.le,
    "gt": lax.gt,
    "ge": lax.ge,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "not": lax.bitwise_not,
    "shift_left": lax.shift_left,
    "shift_right_logical": lax.shift_right_logical,
    "shift_right_arithmetic": lax.shift_right_arithmetic,
    "select_n": lax.select_n,
}
# Only for a step's scalars, where there is no XLA to compute them. The Triton and XLA back ends have them.
TRANSCENDENTAL: dict[str, Callable[..., jax.Array]] = {"pow": lax.pow, "exp": lax.exp, "log": lax.log}
# Each reduction, and the elementwise operation that it folds over a block.
REDUCTIONS = {"reduce_max": "max", "reduce_min": "min", "reduce_sum": "add"}
FOLDED_ROWS = 64


class UnsupportedError(NotImplementedError):
    """A back end cannot run this program, or cannot run here."""


class Kind(enum.IntEnum):
    """How often a value varies. An operation's arguments broadcast to the greatest kind among them."""

    SCALAR = 0
    BLOCK = 1
    ELEMENT = 2


class Port(NamedTuple):
    """An array that a program reads or writes.

    With `per_byte` above 1 the array holds packed codes, which the program sees one to a uint8. A block of `n`
    elements then takes `h = ceil(n / per_byte)` bytes, and byte `j` holds elements `j, j + h, ...`, low bits first.

    With `rows`, the array has less than a row for each row of elements. "same" is an input of one row, which all read.
    A key of REDUCTIONS is an output with that reduction of every FOLDED_ROWS rows, column by column.

    A `shared` input is a scalar that is the same for all the leaves of a launch, so a back end need pass only one.
    """

    kind: Kind
    dtype: np.dtype
    per_byte: int = 1
    rows: str = ""
    shared: bool = False

    @property
    def is_coded(self) -> bool:
        """Whether it has the type of codes or of scales."""
        return self.kind != Kind.SCALAR and self.dtype in (np.uint8, np.uint16, np.int32)

    def shape(self, layout: Layout) -> tuple[int, ...]:
        if self.rows:
            count = 1 if self.rows == "same" else -(-layout.rows // FOLDED_ROWS)
            return (count, *[1] * (len(layout.leading) - 1), *layout.shape[-layout.axes :])
        if self.kind == Kind.ELEMENT:
            return layout.codes_shape(self.per_byte)
        return layout.scales_shape if self.kind == Kind.BLOCK else ()


class Op(NamedTuple):
    """One operation; `args` are the positions of earlier ones.

    `name` is a key of ELEMENTWISE, TRANSCENDENTAL or REDUCTIONS, or one of:

    - "input": port number `value`.
    - "const": the scalar whose bytes are `value`.
    - "start": the flat position in the array of the block's first element, as a uint32 that wraps.
    - "lane": the element's position in its block, as a uint32.
    - "convert", "bitcast": the argument as `dtype`.

    A reduction skips the lanes that a short block lacks.
    """

    name: str
    args: tuple[int, ...]
    dtype: np.dtype
    kind: Kind
    value: Any = None

    @property
    def constant(self) -> np.generic:
        return np.frombuffer(self.value, self.dtype)[0]


@dataclasses.dataclass(frozen=True)
class Program:
    """What to compute for each block of an array.

    Attributes:
        block: Elements in a full block, a multiple of 8.
        inputs: The arrays read.
        outputs: The arrays written.
        ops: The operations, each after its arguments.
        results: For each output, the operation that gives it. A lesser kind is broadcast.
        aliases: Pairs (input, output) that should share their memory.
    """

    block: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    ops: tuple[Op, ...]
    results: tuple[int, ...]
    aliases: tuple[tuple[int, int], ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.block, self.ops, self.results, self.aliases))

    @functools.cached_property
    def blockwise(self) -> bool:
        """Whether the result depends on where the blocks end."""
        return self.rowwise or any(port.kind == Kind.BLOCK or port.per_byte > 1 for port in self.inputs + self.outputs)

    @functools.cached_property
    def rowwise(self) -> bool:
        """Whether any port has `rows`."""
        return any(port.rows for port in self.inputs + self.outputs)

    @functools.cached_property
    def parts(self) -> int:
        """How many codes the narrowest have to a byte."""
        return max(port.per_byte for port in self.inputs + self.outputs)

    @functools.cached_property
    def positional(self) -> bool:
        """Whether the result depends on where in the array a block is."""
        return any(op.name == "start" for op in self.ops)

    @functools.cached_property
    def likes(self) -> tuple[int, ...]:
        """For each output, the input that it replaces, or else the first of those that are most like it."""

        def like(output: int, new: Port) -> int:
            traits = [(port.kind, port.per_byte, port.is_coded, port.dtype) for port in (new, *self.inputs)]
            likeness = [
                ((i, output) in self.aliases, *map(operator.eq, traits[0], x)) for i, x in enumerate(traits[1:])
            ]
            return likeness.index(max(likeness))

        return tuple(like(*pair) for pair in enumerate(self.outputs))

    def cut(self, layout: Layout) -> Layout:
        """The layout to run an array in. Where blocks mean nothing, one long row has the fewest short ones."""
        return layout if self.blockwise else layout._replace(axes=len(layout.shape))

    def given_starts(self) -> "Program":
        """This program reading each block's position from one more input, as a shard of a larger array must."""
        port = Port(Kind.BLOCK, np.dtype(np.uint32))
        read = Op("input", (), port.dtype, port.kind, len(self.inputs))
        ops = tuple(read if op.name == "start" else op for op in self.ops)
        return dataclasses.replace(self, inputs=(*self.inputs, port), ops=ops)

    def given_per_block(self, scalars: Collection[int]) -> "Program":
        """This program with one value for each block at these input ports, which were scalars."""
        inputs = tuple(Port(Kind.BLOCK, port.dtype) if i in scalars else port for i, port in enumerate(self.inputs))
        ops: list[Op] = []
        for op in self.ops:
            kinds = [inputs[op.value].kind] if op.name == "input" else [ops[i].kind for i in op.args]
            ops.append(op._replace(kind=max(kinds, default=op.kind)) if op.kind == Kind.SCALAR else op)
        return dataclasses.replace(self, inputs=inputs, ops=tuple(ops))


class Leaf(NamedTuple):
    """One run of a program: an array for each input port. Each has the size, if not the shape, that its port names."""

    layout: Layout
    operands: Sequence[jax.Array]


def apply(op: Op, args: Sequence[jax.Array]) -> jax.Array:
    """An elementwise operation, "convert" or "bitcast" in JAX, on arguments that are scalars or of one shape."""
    if op.name == "convert":
        return lax.convert_element_type(args[0], op.dtype)
    if op.name == "bitcast":
        return lax.bitcast_convert_type(args[0], op.dtype)
    return (ELEMENTWISE.get(op.name) or TRANSCENDENTAL[op.name])(*args)


def identity(op: Op) -> np.generic:
    """The value that leaves the reduction `op` unchanged."""
    if op.name == "reduce_sum":
        return op.dtype.type(0)
    least, most = (-np.inf, np.inf) if op.dtype == np.float32 else (jnp.iinfo(op.dtype).min, jnp.iinfo(op.dtype).max)
    return op.dtype.type(least if op.name == "reduce_max" else most)
