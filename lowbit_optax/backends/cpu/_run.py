"""Registers a program's kernel with XLA and calls it."""

import ctypes
import functools
import hashlib
import importlib.resources
import re
import sys
import threading
from collections.abc import Sequence

import jax
import numpy as np

from ...blocks import FOLDED_ROWS, Layout, Leaf, Program
from . import _abi, _llvm
from ._kernel import generate

# Threads take at least this many elements at a time, and waking one is worth it for twice as many. Large arrays go in
# larger chunks, so that two threads seldom fault in the same huge page.
_CHUNK = 2**16
# An array is among a call's arguments or results, at the address that one of its 64-bit words holds, or in that word.
ARGUMENT, RESULT, ADDRESS, WORD = range(4)
# For each leaf, and each of its inputs and then its outputs: one of those, and an index.
Slots = Sequence[Sequence[tuple[int, int]]]


def run(program: Program, leaves: Sequence[Leaf], after: Sequence[jax.Array] = ()) -> list[list[jax.Array]]:
    """Runs all the leaves in one call, once `after` is ready. Returns each one's outputs, in the ports' shapes."""
    arguments: list[jax.Array] = []
    results: list[jax.ShapeDtypeStruct] = []
    aliases: dict[int, int] = {}
    slots: list[list[tuple[int, int]]] = []
    for leaf in leaves:
        read = []
        for i, (port, x) in enumerate(zip(program.inputs, leaf.operands)):
            if port.shared and slots:
                read.append(i)  # The first leaf's operands come first.
            else:
                read.append(len(arguments))
                arguments.append(x.reshape(port.shape(leaf.layout)))
        written = range(len(results), len(results) + len(program.outputs))
        results += [jax.ShapeDtypeStruct(port.shape(leaf.layout), port.dtype) for port in program.outputs]
        aliases.update({read[source]: written[target] for source, target in program.aliases})
        slots.append([(ARGUMENT, i) for i in read] + [(RESULT, i) for i in written])
    target, table = prepare(program, [leaf.layout for leaf in leaves], slots)
    outputs = iter(jax.ffi.ffi_call(target, results, input_output_aliases=aliases)(*arguments, *after, table=table))
    return [[next(outputs) for _ in program.outputs] for _ in leaves]


def prepare(program: Program, layouts: Sequence[Layout], slots: Slots) -> tuple[str, np.ndarray]:
    """The FFI target for `program`, and the `table` attribute to call it with. The words are its first argument."""
    return _register(program, is_ragged(program, layouts)), table_of(program, layouts, slots)


def is_ragged(program: Program, layouts: Sequence[Layout]) -> bool:
    return program.rowwise or any(layout.tail for layout in layouts)


def table_of(program: Program, layouts: Sequence[Layout], slots: Slots) -> np.ndarray:
    """A launch, as runtime.ll reads it."""
    size = sum(layout.size for layout in layouts)
    least = min(max(size // 64, _CHUNK), 8 * _CHUNK) // program.block
    folds = any(port.rows for port in program.outputs)
    rows, chunks = [], 0
    for layout, sources in zip(layouts, slots, strict=True):
        blocks = layout.rows * layout.blocks_per_row
        together = FOLDED_ROWS * layout.blocks_per_row if folds else 1  # One thread takes all the rows of a fold.
        per_chunk = max(least // together, 1) * together
        first, chunks = chunks, chunks + -(-blocks // per_chunk)
        rows += [chunks, first, blocks, layout.columns, layout.size, per_chunk]
        rows += [4 * index + source for source, index in sources]
    helpers = size // (2 * _CHUNK)
    return np.array([len(slots[0]), chunks, helpers, *rows], np.int64)


@functools.cache
def _register(program: Program, ragged: bool) -> str:
    return register(generate(program, ragged, _llvm.vector_width()))


def register(kernel: str) -> str:
    """The name of an FFI target that launches this IR's `@blocks`, or with none, a list of other kernels."""
    # JAX's compilation cache outlives the process, so the name has to say exactly what the kernel does.
    target = "lowbit_optax_" + hashlib.sha256((kernel + runtime()).encode()).hexdigest()[:24]
    target += "_to_load_in_another_process_pass_implementation_xla"  # XLA's error there gives only the name.
    handler = f"""
        define ptr @handler(ptr %frame) {{
          %error = call ptr inttoptr (i64 {_handle()} to ptr)(ptr %frame, ptr {"@blocks" if kernel else "null"})
          ret ptr %error
        }}"""
    with _registering:  # XLA refuses a second handler of one name, and threads may take their first steps together.
        if target not in _registered:
            function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(_llvm.address_of("handler", kernel + handler))
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(function), platform="cpu")
            _registered.add(target)
    return target


_registered: set[str] = set()
_registering = threading.Lock()


@functools.cache
def runtime() -> str:
    """The shared handler's IR, filled in for this jaxlib."""
    major, minor = _abi.version()
    constants = {
        "major": major,
        "minor": minor,
        "yield": "SwitchToThread" if sys.platform == "win32" else "sched_yield",
    }

    def fill(match: re.Match[str]) -> str:
        if match[1]:
            return str(_abi.size(match[2]))
        return str(constants[match[2]] if match[2] in constants else _abi.offset(match[2]))

    template = importlib.resources.files(__package__).joinpath("runtime.ll").read_text(encoding="utf-8")
    return re.sub(r"\[(sizeof )?([\w.]+)\]", fill, template)


@functools.cache
def _handle() -> int:
    return _llvm.address_of("handle", runtime())
