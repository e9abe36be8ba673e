"""Writes LLVM IR as text, and compiles it."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import NamedTuple

import llvmlite.binding as llvm

from ...blocks import UnsupportedError

# Machine code lives as long as its engine does, and XLA keeps its address for good.
_engines: list[llvm.ExecutionEngine] = []
_lock = threading.Lock()


class Register(NamedTuple):
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def i64(number: int) -> Register:
    return Register("i64", str(number))


class Function:
    """The body of one function, written an instruction at a time."""

    def __init__(self) -> None:
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self._numbers = itertools.count()

    def text(self, signature: str) -> str:
        return "\n".join([*self._declarations, f"define {signature} {{", *self._entry, *self._lines, "ret void", "}"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def let(self, type: str, instruction: str) -> Register:
        value = Register(type, f"%v{next(self._numbers)}")
        self.do(f"{value.name} = {instruction}")
        return value

    def binary(self, instruction: str, x: Register, y: Register | int) -> Register:
        return self.let(x.type, f"{instruction} {x}, {y if isinstance(y, int) else y.name}")

    def call(self, type: str, name: str, *args: Register, flags: str = "") -> Register:
        self._declarations[f"declare {type} @{name}({', '.join(arg.type for arg in args)})"] = None
        instruction = f"call {flags} {type} @{name}({', '.join(map(str, args))})"
        if type != "void":
            return self.let(type, instruction)
        self.do(instruction)
        return Register(type, "")

    def stack(self, size: int) -> Register:
        """The address of `size` bytes of scratch."""
        value = Register("ptr", f"%v{next(self._numbers)}")
        self._entry.append(f"{value.name} = alloca [{size} x i8], align 64")
        return value

    def at(self, base: Register, type: str, index: Register) -> Register:
        return self.let("ptr", f"getelementptr {type}, {base}, {index}")

    def load(self, type: str, address: Register) -> Register:
        return self.let(type, f"load {type}, {address}, align 1")

    def store(self, value: Register, address: Register) -> None:
        self.do(f"store {value}, {address}, align 1")

    @contextlib.contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        label = f"b{next(self._numbers)}"
        self.do(f"br {condition}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.do(f"br label %{label}.end\n{label}.end:")

    @contextlib.contextmanager
    def loop(self, start: Register, stop: Register, step: int = 1) -> Iterator[Register]:
        """A loop that runs at least once."""
        label = f"b{next(self._numbers)}"
        self.do(f"br label %{label}.in\n{label}.in:\nbr label %{label}\n{label}:")
        counter = self.let("i64", f"phi i64 [{start.name}, %{label}.in], [%{label}.next, %{label}.latch]")
        yield counter
        self.do(f"br label %{label}.latch\n{label}.latch:\n%{label}.next = add nsw {counter}, {step}")
        more = self.let("i1", f"icmp slt i64 %{label}.next, {stop.name}")
        self.do(f"br {more}, label %{label}, label %{label}.end\n{label}.end:")


def vector_width() -> int:
    """Floats to work on at once. Two registers' worth hide the latency of a division; more would spill."""
    return 32 if llvm.get_host_cpu_features().get("avx512f") else 16


def machine(triple: str, cpu: str, features: str = "") -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features, opt=2, jit=True)


def optimize(text: str, target: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return module


def address_of(name: str, text: str) -> int:
    """Compiles `text` for this processor and returns the address of its function `name`."""
    with _lock:
        features = llvm.get_host_cpu_features()
        if features.get("f16c") is False:
            raise UnsupportedError("The CPU kernel needs an x86 processor with F16C (2012 or later).")
        target = machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten())
        engine = llvm.create_mcjit_compiler(optimize(text, target), target)
        engine.finalize_object()
        _engines.append(engine)
        return engine.get_function_address(name)
