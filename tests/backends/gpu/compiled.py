"""Back ends that compile a kernel for a described card and emulate its PTX."""

import functools
import os
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from benchmarks import gpu_offline
from lowbit_optax.backends import tiles
from tests.backends.gpu.emulator import emulate


@functools.cache
def mosaic_ptx(kernel):
    from lowbit_optax.pallas._mosaic import launch

    with jax.default_device(gpu_offline.devices()[0]):
        _, (ptx,) = gpu_offline.compile_with_ptx(launch, kernel, _operands(kernel, "sm_90"), 90)
    return ptx


def triton_ptx(kernel, architecture="sm_80"):
    from lowbit_optax.backends.triton._run import _launch

    with (
        jax.default_device(gpu_offline.devices(architecture)[0]),
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ),  # which importing jax-triton changes
        mock.patch.multiple("jax_triton.triton_lib", _JAX_TRITON_DUMP_DIR=folder, _COMPILED_KERNEL_CACHE={}),
    ):
        jax.jit(functools.partial(_launch, kernel)).lower(_operands(kernel, architecture))
        (path,) = Path(folder).glob("*/*.ptx")
        return path.read_text()


def _operands(kernel, architecture):
    return gpu_offline.described([buffer.type for buffer in kernel.buffers[: kernel.operands]], architecture)


def parameters(kernel, is_triton=False):
    """The buffer that each of a compiled kernel's parameters points to."""
    if is_triton:
        return [*range(kernel.operands), *kernel.results]
    # MLIR gives a kernel its parameters in the order of their first use.
    accesses = (op.value for op in kernel.ops if op.name in ("load", "store"))
    return list(dict.fromkeys(buffer for access in accesses for buffer in access.buffers))


def kernel_of(program, leaves, narrow=False):
    """The one kernel that serves these leaves, whose operands may be mere shapes."""
    return tiles._run._kernel(program, tuple(leaf.layout for leaf in leaves), narrow)


def emulated(ptx_of=mosaic_ptx, is_triton=False):
    """A function like `xla.run`. It runs at once on NumPy operands, or inside a program compiled for the CPU."""

    def launch(kernel, operands):
        buffers = [np.array(operand) for operand in operands]
        buffers += [np.full(buffer.type.shape, 77, buffer.port.dtype) for buffer in kernel.buffers[len(buffers) :]]
        emulate(ptx_of(kernel), [buffers[i] for i in parameters(kernel, is_triton)], range(kernel.tiles))
        return [buffers[i] for i in kernel.results]

    def run(program, leaves):
        traced = isinstance(leaves[0].operands[0], jax.core.Tracer)
        return tiles.run(program, leaves, tiles.on_host(launch) if traced else launch, narrow=is_triton)

    return run
