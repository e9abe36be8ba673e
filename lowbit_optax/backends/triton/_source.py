"""A kernel as the source of a Triton function."""

from collections.abc import Iterator

import numpy as np

from ...blocks import Kind, Op
from ..tiles import Kernel, TableKernel, can_prefetch, instruction, prefetches

NAME = "lowbit_optax"
INTERPRETER = "interpreter"

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shift_left": "<<"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_TEMPLATES = {name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()} | {
    "neg": "{0} * -1",  # Triton's negation is a subtraction, which loses the sign of zero.
    "abs": "tl.abs({0})",
    "max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "sqrt": "tl.sqrt({0})",
    "rsqrt": "tl.rsqrt({0})",
    # From 2**23 up every float is whole. libdevice's rint is not in the interpreter.
    "round": "tl.where(tl.abs({0}) < 8388608.0, ((tl.abs({0}) + 8388608.0 - 8388608.0).to(tl.uint32, bitcast=True)"
    " | {0}.to(tl.uint32, bitcast=True) >> 31 << 31).to(tl.float32, bitcast=True), {0})",
    "shift_right_logical": "({0}.to(tl.uint32) >> {1}.to(tl.uint32)).to({type})",
    "shift_right_arithmetic": "({0}.to(tl.int32) >> {1}.to(tl.int32)).to({type})",
    "clamp": "tl.minimum(tl.maximum({0}, -{1}, tl.PropagateNan.ALL), {1}, tl.PropagateNan.ALL)",
    "finite_if": "tl.where((tl.abs({0}) <= 3.4028234663852886e38) & ({1} > {2}), {0}, 0.0)",
    "high_half": "({0} >> 16).to(tl.uint16).to({type}, bitcast=True)",
    "with_neighbours": "{0}.to({type})",
    "byte_plus": "{0}.to({type}) + {value}",
    # In 64 bits, as the card's own are too rough for 1 - b2**count. They run once for each leaf.
    "exp": "tl.exp({0}.to(tl.float64)).to({type})",
    "log": "tl.log({0}.to(tl.float64)).to({type})",
    "pow": "tl.where({1} == 0, 1.0, tl.where(({0} < 0) & (tl.abs({1}) % 2 == 1), -1.0, 1.0) * tl.exp({1}.to(tl.float64)"
    " * tl.log(tl.where({1} % 1 == 0, tl.abs({0}), {0}).to(tl.float64))).to({type}))",
    "select_n": "tl.where({0}, {2}, {1})",
    "convert": "{0}.to({type})",
    "bitcast": "{0}.to({type}, bitcast=True)",
    # The interpreter runs tl.max and its like only if TRITON_INTERPRET was set before Triton was imported.
    "reduce_max": "tl.reduce({0}, 1, tl.standard._elementwise_max)",
    "reduce_min": "tl.reduce({0}, 1, tl.standard._elementwise_min)",
    "reduce_sum": "tl.reduce({0}, 1, tl.standard._sum_combine)",
    "barrier": "tl.debug_barrier()",
}
_FOR_INTEGERS = {"div": "{0} // {1}", "neg": "~{0} + 1"}
# Triton's own pass over a NaN, where XLA's return it.
_ANY_NAN = _TEMPLATES["reduce_sum"].format("tl.where({0} == {0}, 0.0, {0})")
_FOR_FLOATS = {name: f"{_TEMPLATES[name]} + {_ANY_NAN}" for name in ("reduce_max", "reduce_min")}
# To nearest even. The interpreter's own conversion truncates.
_TO_BFLOAT16 = (
    "tl.where({0} == {0}, ({0}.to(tl.uint32, bitcast=True) + 0x7FFF + ({0}.to(tl.uint32, bitcast=True) >> 16 & 1))"
    " >> 16, 0x7FC0).to(tl.uint16).to(tl.bfloat16, bitcast=True)"
)


def source(kernel: Kernel | TableKernel, target: int | str) -> str:
    """The text of a function called NAME, which expects `triton.language` as `tl`.

    A Kernel's parameters are its operands and then its results. A TableKernel's are the table, the position of its
    index there, and the shift. `target` is an NVIDIA card's compute capability, an AMD card's name, or INTERPRETER.
    """
    if isinstance(kernel, Kernel):
        parameters = [f"buffer{i}" for i in range(kernel.operands)]
        parameters += [f"buffer{i}" if i >= kernel.operands else f"alias{i}" for i in kernel.results]
        lines = []
    else:
        parameters = ["table", "index", "shift"]
        lines = [
            "row = table + tl.load(table + index + (tl.program_id(0) >> shift))",
            f"left = tl.load(row) + tl.load(row + 1) - tl.program_id(0).to(tl.int64) * {kernel.tile.blocks}",
            "if left <= 0:",
            "    return",
        ]
        columns = {op.value.buffers[0] for op in kernel.ops if op.name in ("load", "store") and op.value.stride}
        lines += [f"address{column} = tl.load(row + {column})" for column in sorted(columns)]
    for i, op in enumerate(kernel.ops):
        if op.name != "prefetch":
            lines.append(f"v{i} = {_expression(kernel, op, target)}")
        elif isinstance(target, int) and can_prefetch(target):
            lines += _prefetch(kernel, op)
    return f"def {NAME}({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)


def _expression(kernel: Kernel | TableKernel, op: Op, target: int | str) -> str:
    tile, args = kernel.tile, [f"v{i}" for i in op.args]
    shape = [tile.blocks, tile.width] if op.kind == Kind.ELEMENT else [tile.blocks]
    dtype = _type(op)
    if op.name == "const":
        if op.dtype == np.float32:  # By its bits, since inf and nan have no literal.
            return f"tl.full({shape}, {op.constant.view(np.uint32)}, tl.uint32).to({dtype}, bitcast=True)"
        return f"tl.full({shape}, {int(op.constant)}, {dtype})"
    if op.name == "block":
        return f"tl.program_id(0).to({dtype}) * {tile.blocks} + tl.arange(0, {tile.blocks}).to({dtype})"
    if op.name == "column":
        return f"tl.broadcast_to(tl.load(row + {op.value}).to({dtype}), {shape})"
    if op.name == "lane":
        return f"tl.broadcast_to(tl.arange(0, {tile.width})[None, :], {shape}).to({dtype})"
    if op.name == "widen":
        return f"tl.broadcast_to({args[0]}[:, None], {shape})"
    if op.name in ("load", "store"):
        return _access(kernel, op, args)
    if isinstance(target, int) and (ptx := instruction(op, [kernel.ops[i] for i in op.args], tile, target)):
        types = [op.dtype, *(kernel.ops[i].dtype for i in op.args[: ptx.arity])]
        constraints = ",".join(
            "=" * (i == 0) + ("f" if x == np.float32 else "r")
            for i, x in enumerate(types)
            for _ in range(ptx.registers(x))
        )
        operands = ", ".join(args[: ptx.arity])
        return f"tl.inline_asm_elementwise({ptx.ptx!r}, {constraints!r}, [{operands}], {dtype}, True, {ptx.pack})"
    if target == INTERPRETER and op.name == "convert" and op.dtype.name == "bfloat16":
        return _TO_BFLOAT16.format(*args)
    special = _FOR_FLOATS if op.dtype == np.float32 else _FOR_INTEGERS
    return (special.get(op.name) or _TEMPLATES[op.name]).format(*args, type=dtype, value=op.value)


def _type(op: Op) -> str:
    return "tl.int1" if op.dtype == bool else f"tl.{op.dtype.name}"


def _access(kernel: Kernel | TableKernel, op: Op, args: list[str]) -> str:
    if not op.value.stride and len(op.value.buffers) == 1:  # One value for the whole tile.
        return f"tl.broadcast_to(tl.load({_pointer(kernel, op, args[0])}), [{kernel.tile.blocks}])"
    address, (mask, *value) = _address(kernel, op), args[5:]
    if op.kind == Kind.ELEMENT:
        # Told the same vector for every type, Triton gives all elements one layout and moves none between threads.
        vector = kernel.tile.vector
        address = f"tl.max_contiguous(tl.multiple_of({address}, [1, {vector * op.dtype.itemsize}]), [1, {vector}])"
        mask = f"tl.max_constancy({mask}, [1, {vector}])"
    return f"tl.{op.name}({', '.join([address, *value, mask])})"


def _prefetch(kernel: Kernel | TableKernel, op: Op) -> Iterator[str]:
    """The lines for a prefetch, which Triton lacks."""
    late = f"left <= {op.value.margin}"
    if isinstance(kernel, Kernel):
        late = f"tl.program_id(0) >= {kernel.prefetching(op.value)}"
    for i in op.args:
        load = kernel.ops[i]
        count = kernel.tile.vector if load.kind == Kind.ELEMENT else 1
        address = f"${count}+{op.value.distance(load)}"
        body = prefetches("late", [address] * 2) if i == op.args[-1] else f"@!late prefetch.global.L2 [{address}];"
        ptx = f"{{ .reg .pred late; setp.ne.u32 late, ${2 * count}, 0; {body} }}"
        constraints = ",".join(kind for kind in ("=r", "l", "r", "f") for _ in range(count))
        # With the loaded value as an operand, the threads share out the addresses as they did for the load.
        operands = f"[({_address(kernel, load)}).to(tl.int64), ({late}).to(tl.int32), v{i}.to(tl.float32)]"
        yield f"tl.inline_asm_elementwise({ptx!r}, {constraints!r}, {operands}, tl.int32, False, {count})"


def _address(kernel: Kernel | TableKernel, op: Op) -> str:
    leaf, block, row, gap, offset = (f"v{i}" for i in op.args[:5])
    start = f"{block}.to(tl.int64) * {op.value.stride} - {row}.to(tl.int64) * {gap}.to(tl.int64)"
    return (
        f"({_pointer(kernel, op, leaf)} + ({start})){'[:, None]' * (op.kind == Kind.ELEMENT)} + {offset}.to(tl.int64)"
    )


def _pointer(kernel: Kernel | TableKernel, op: Op, leaf: str) -> str:
    first, *others = op.value.buffers
    if isinstance(kernel, TableKernel):
        word = f"address{first}" if op.value.stride else f"(row + {first})"
        return f"{word}.to(tl.pointer_type({_type(op)}))"
    pointer = f"buffer{first}"
    for number, buffer in enumerate(others, 1):
        pointer = f"tl.where({leaf} == {number}, buffer{buffer}, {pointer})"
    return pointer
