"""Compiles for NVIDIA cards that are described, not present, and reads the machine code.

It needs jax's CUDA plugin, `ptxas` on the PATH, and the `nvdisasm` that comes with Triton.
"""

import functools
import importlib.metadata
import math
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

# Architecture: the card's name, its multiprocessors, and the shared memory of each in KiB.
CARDS = {
    "sm_75": ("T4", 40, 64),
    "sm_80": ("A100", 108, 164),
    "sm_89": ("L40S", 142, 100),
    "sm_90": ("H100", 132, 228),
    "sm_100": ("B200", 148, 228),
}


def missing() -> str | None:
    """What this machine lacks, if anything."""
    installed = {distribution.name.replace("_", "-") for distribution in importlib.metadata.distributions()}
    if not installed & {"jax-cuda12-plugin", "jax-cuda13-plugin"}:
        return "jax's CUDA plugin is not installed"
    if "triton" not in installed:
        return "Triton, which brings nvdisasm, is not installed"
    return None if shutil.which("ptxas") else "ptxas is not on the PATH"


@functools.cache
def devices(architecture: str = "sm_90", count: int = 1) -> list[jax.Device]:
    """The devices of a described machine. Programs compile for them and cannot run."""
    name, cores, shared = CARDS[architecture]
    major, minor = divmod(int(architecture.removeprefix("sm_")), 10)
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    description = f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {name}"
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
          core_count: {cores} fpus_per_core: 128 clock_rate_ghz: 1.7
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
          registers_per_block_limit: 65536 registers_per_core_limit: 65536
          shared_memory_per_block: 49152
          shared_memory_per_block_optin: {(shared - 1) * 1024} shared_memory_per_core: {shared * 1024}
          block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
          device_memory_size: {80 * 2**30} memory_bandwidth: {2 * 10**12} l2_cache_size: {40 * 2**20}
        }}"""
    return topologies.get_topology_desc("", "cuda", target_config=description, topology=f"1x1x{count}").devices


def described(tree, architecture: str = "sm_90"):
    """The shapes of a tree of arrays, placed on one described card."""
    sharding = jax.sharding.make_single_device_sharding(devices(architecture)[0])
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def compile_with_ptx(function, *args) -> tuple[jax.stages.Compiled, list[str]]:
    """Compiles a jitted function, and returns the PTX of its Mosaic GPU kernels too."""
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_TO=folder):
            compiled = function.lower(*args).compile()
        return compiled, [path.read_text() for path in sorted(Path(folder).glob("*.ptx"))]


def launches(compiled: jax.stages.Compiled, large: bool = False) -> list[str]:
    """The lines of HLO that start work on the device. `large` keeps those that give 1,000 elements or more."""
    text = compiled.as_text()
    lines = re.finditer(r"= (.*?) (?:custom-call|fusion|copy|call)\(.*", text[text.index("\nENTRY") :])

    def size(types: str) -> int:
        return sum(math.prod(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)\]", types))

    return [line[0] for line in lines if not large or size(line[1]) >= 1000]


class MachineCode(NamedTuple):
    """What each thread of a kernel takes. The kernels have no loops, so it runs each instruction at most once."""

    registers: int
    spilled_bytes: int
    instructions: list[str]


def assemble(ptx: str) -> MachineCode:
    """Assembles PTX for the architecture that it names."""
    architecture = re.search(r"\.target (\w+)", ptx)[1]
    nvdisasm = importlib.metadata.distribution("triton").locate_file("triton/backends/nvidia/bin/nvdisasm")
    run = functools.partial(subprocess.run, check=True, capture_output=True, text=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        report = run(["ptxas", "-v", "-arch", architecture, "kernel.ptx", "-o", "kernel.cubin"], cwd=folder).stderr
        listing = run([nvdisasm, "-c", "kernel.cubin"], cwd=folder).stdout
    return MachineCode(
        registers=int(re.search(r"Used (\d+) registers", report)[1]),
        spilled_bytes=sum(map(int, re.findall(r"(\d+) bytes (?:spill|stack)", report))),
        instructions=[
            name for name in re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([\w.]+)", listing) if name != "NOP"
        ],
    )
