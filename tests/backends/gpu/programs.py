"""Block programs whose arithmetic is exact, so that every back end must give the reference's bits."""

import jax
import jax.numpy as jnp
import numpy as np

from lowbit_optax.blocks import REDUCTIONS, Kind, Layout, Leaf, Op, Port, Program

SCALAR, BLOCK, ELEMENT = Kind
F32, I32, U32, U8 = np.float32, np.int32, np.uint32, np.uint8


class Writer:
    def __init__(self):
        self.inputs, self.outputs, self.ops, self.results, self.aliases = [], [], [], [], []

    def __call__(self, name, *args, dtype=None, kind=None, value=None):
        dtype = self.ops[args[-1]].dtype if dtype is None else np.dtype(dtype)
        kind = BLOCK if name in REDUCTIONS else max(self.ops[i].kind for i in args) if kind is None else kind
        self.ops.append(Op(name, args, dtype, kind, value))
        return len(self.ops) - 1

    def read(self, kind, dtype, per_byte=1):
        self.inputs.append(Port(kind, np.dtype(dtype), per_byte))
        return self("input", dtype=dtype, kind=kind, value=len(self.inputs) - 1)

    def constant(self, number, dtype):
        return self("const", dtype=dtype, kind=SCALAR, value=np.array(number, dtype).tobytes())

    def convert(self, x, *dtypes):
        for dtype in dtypes:
            x = self("convert", x, dtype=dtype)
        return x

    def write(self, x, over=None):
        port = Port(self.ops[x].kind, self.ops[x].dtype)
        if over is not None:
            port = self.inputs[self.ops[over].value]
            self.aliases.append((self.ops[over].value, len(self.outputs)))
        self.outputs.append(port)
        self.results.append(x)

    def program(self, block):
        return Program(block, *map(tuple, (self.inputs, self.outputs, self.ops, self.results, self.aliases)))


def addressing(block, per_bytes):
    """Every output depends on its element's position, on its whole block and on its leaf's scalar."""
    w = Writer()
    weights, scale, salt = w.read(ELEMENT, F32), w.read(BLOCK, I32), w.read(SCALAR, U32)
    index = w("add", w("add", w("start", dtype=U32, kind=BLOCK), w("lane", dtype=U32, kind=ELEMENT)), salt)
    mixed = w("add", w("bitcast", index, dtype=I32), scale)
    for per_byte in per_bytes:
        codes = w.read(ELEMENT, U8, per_byte)
        mixed = w("add", w("mul", mixed, w.constant(3, I32)), w.convert(codes, I32))
        w.write(w.convert(w("and", mixed, w.constant(2 ** (8 // per_byte) - 1, I32)), U8), over=codes)
    w.write(w("add", w("reduce_max", mixed), w("reduce_min", mixed)), over=scale)
    w.write(w("reduce_sum", weights))
    w.write(w("sub", weights, w("reduce_max", weights)), over=weights)
    return w.program(block)


def arithmetic():
    """Every operation and type, each to an output of its own."""
    w = Writer()
    x, y, i, j, u, v = (w.read(ELEMENT, dtype) for dtype in (F32, F32, I32, I32, U32, U32))
    for a, b in ((x, y), (i, j), (u, v)):
        for name in ("add", "sub", "mul", "max", "min"):
            w.write(w(name, a, b))
        for name in ("eq", "ne", "lt", "le", "gt", "ge"):
            w.write(w(name, a, b, dtype=bool))
    flag, scalar_flag = w.read(ELEMENT, bool), w.read(SCALAR, bool)
    for a, b in ((i, j), (flag, scalar_flag)):
        for name in ("and", "or", "xor"):
            w.write(w(name, a, b))
        w.write(w("not", a))
    for name in ("shift_left", "shift_right_logical", "shift_right_arithmetic"):
        for a, dtype in ((i, I32), (u, U32)):
            w.write(w(name, a, w.constant(5, dtype)))
    for a in (x, i):
        for name in ("neg", "abs", "reduce_max", "reduce_min"):
            w.write(w(name, a))
    for name in ("reduce_max", "reduce_min"):
        w.write(w(name, u))
    # The patterns that the GPU kernels have shorter ways to compute.
    w.write(w("min", w("max", x, w.constant(-9, F32)), w.constant(9, F32)))
    w.write(
        w.convert(
            w("bitcast", w("and", w("bitcast", y, dtype=I32), w.constant(-(2**16), I32)), dtype=F32), jnp.bfloat16
        )
    )
    is_finite = w("lt", w("abs", x), w.constant(np.inf, F32), dtype=bool)
    w.write(w("select_n", w("and", w("ge", i, w.constant(2**24, I32), dtype=bool), is_finite), w.constant(0, F32), x))
    w.write(w.convert(w("round", w("div", w.convert(w("and", i, w.constant(-4, I32)), F32), w.constant(8, F32))), I32))
    w.write(w("add", w.convert(w.read(ELEMENT, U8), I32), w.constant(-10, I32)))
    w.write(w("round", w("div", x, w.constant(4, F32))))
    power = w("select_n", flag, w.constant(4, F32), w.constant(64, F32))
    w.write(w("add", w("sqrt", power), w("rsqrt", power)))
    w.write(w.convert(flag, I32))
    w.write(
        w.convert(
            w("mul", w.convert(w("shift_right_arithmetic", i, w.constant(9, I32)), F32), w.constant(0.75, F32)), I32
        )
    )
    for dtype in (jnp.bfloat16, np.float16):
        half, scalar = w.read(ELEMENT, dtype), w.read(SCALAR, dtype)
        w.write(w.convert(w("mul", w.convert(half, F32), w.convert(scalar, F32)), dtype), over=half)
    for dtype in (np.int8, np.uint8, np.uint16):
        narrow = w.read(ELEMENT, dtype)
        w.write(w.convert(narrow, I32))
        w.write(w.convert(i, dtype), over=narrow)
    return w.program(16)


def leaves(program, *shapes, seed=0):
    """Random operands. Floats are small whole numbers, and the unused bits of packed codes are not zero."""
    random = np.random.default_rng(seed)

    def operand(port, layout):
        shape = port.shape(layout)
        if port.dtype == bool or jnp.issubdtype(port.dtype, np.floating):
            return np.asarray(
                random.integers(0, 2, shape) if port.dtype == bool else random.integers(-99, 100, shape), port.dtype
            )
        return np.asarray(random.integers(0, 2**32, shape)).astype(port.dtype)

    layouts = [Layout.of(shape, program.block) for shape in shapes]
    return [Leaf(layout, [operand(port, layout) for port in program.inputs]) for layout in layouts]


def jit(run, program, leaves):
    """`run` as a function of the leaves' operands, and those."""
    layouts = [leaf.layout for leaf in leaves]
    function = jax.jit(lambda operands: run(program, list(map(Leaf, layouts, operands))))
    return function, [leaf.operands for leaf in leaves]


def call(run, program, leaves):
    function, operands = jit(run, program, leaves)
    return jax.device_get(function(operands))


def _with_extremes():
    program = arithmetic()
    (leaf,) = leaves(program, (6, 32))
    leaf.operands[0][0, :4] = np.nan, np.inf, -np.inf, 2.0**40
    leaf.operands[1][1, :2] = np.nan, np.inf
    for first in (2, 4):
        leaf.operands[first][2] = leaf.operands[first + 1][2]
    return program, [leaf]


def _case(block, per_bytes, *shapes):
    program = addressing(block, per_bytes)
    return program, leaves(program, *shapes)


CASES = {
    "every operation": _with_extremes(),
    "whole tiles": _case(128, (1, 2), (8, 512)),
    "a short last tile": _case(96, (1, 2), (7, 480)),
    "short blocks": _case(128, (2, 4), (9, 336)),
    "odd rows": _case(64, (1, 2), (13, 209)),
    "two threads to a byte": _case(32, (2, 4), (11, 101), (5, 70)),
    "many leaves": _case(256, (2,), (3, 512), (4097,), (3, 3, 8, 40), (5,), (2, 300)),
    "the least block": _case(8, (1, 4), (9, 43)),
    "an awkward block": _case(136, (2,), (5, 408)),
    "the greatest block": _case(1024, (2,), (5, 1088)),
}
