"""AdamW's Mosaic GPU kernel as machine code, for each card. It needs no GPU: `python -m benchmarks.gpu_code`."""

import argparse
import concurrent.futures
import functools
import multiprocessing
import sys
from collections.abc import Sequence
from typing import NamedTuple
from unittest import mock

import jax

import lowbit_optax as lowbit
from benchmarks import gpu_offline
from lowbit_optax.backends.tiles import THREADS

# For each element. An H100 issues about 80 while it moves the 8 bytes of the leanest case.
MOST_INSTRUCTIONS = {"sm_80": 100, "sm_89": 100, "sm_90": 80, "sm_100": 80}
ARCHITECTURES = list(MOST_INSTRUCTIONS)
SHAPE = (4096, 4096)
CASES = [("float32", 8), ("float32", 4), ("bfloat16", 8), ("bfloat16", 4)]


class Figures(NamedTuple):
    instructions_per_element: float
    registers: int
    spilled_bytes: int
    temporary_bytes: int
    large_launches: int
    ptx: str


def stepper(tx):
    """A jitted step that works in place."""
    return jax.jit(lambda params, state, grads: lowbit.step(tx, grads, state, params), donate_argnums=(0, 1))


def measure(architecture: str, cases: Sequence[tuple[str, int]] = CASES) -> list[Figures]:
    """The figures for each (weights' type, bits), from a new process: Mosaic GPU serves one architecture in each."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return list(process.map(functools.partial(_measure, architecture), *zip(*cases)))


def _measure(architecture: str, dtype: str, bits: int) -> Figures:
    from lowbit_optax.pallas import _mosaic

    tx, params = lowbit.adamw(1e-3, bits=bits), {"w": jax.ShapeDtypeStruct(SHAPE, dtype)}
    args = gpu_offline.described((params, jax.eval_shape(tx.init, params), params), architecture)
    with mock.patch.object(_mosaic, "launch", wraps=_mosaic.launch) as launch:
        compiled, (ptx,) = gpu_offline.compile_with_ptx(stepper(tx), *args)
    threads = launch.call_args.args[0].tiles * THREADS
    code = gpu_offline.assemble(ptx)
    return Figures(
        len(code.instructions) * threads / params["w"].size,
        code.registers,
        code.spilled_bytes,
        compiled.memory_analysis().temp_size_in_bytes,
        len(gpu_offline.launches(compiled, large=True)),
        ptx,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", default=ARCHITECTURES, help="such as sm_90")
    architectures = parser.parse_args().architectures
    if lack := gpu_offline.missing():
        sys.exit(f"Cannot compile for a GPU here: {lack}.")
    print(
        "| Card | Weights | Bits | Instructions per element | Registers | Spilled bytes | Temporary bytes | Launches |"
    )
    print("|---" * 8 + "|")
    too_long = []
    for architecture in architectures:
        for case, (instructions, *others, _) in zip(CASES, measure(architecture)):
            too_long += [architecture] * (instructions > MOST_INSTRUCTIONS[architecture])
            print("|", " | ".join(map(str, [architecture, *case, f"{instructions:.1f}", *others])), "|", flush=True)
    if too_long:
        sys.exit(
            f"A kernel for {too_long[0]} takes more than {MOST_INSTRUCTIONS[too_long[0]]} instructions per element."
        )


if __name__ == "__main__":
    main()
