"""Hands a kernel's source to jax-triton, or to Triton's interpreter."""

import importlib.metadata
import os
from collections.abc import Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np

from ...blocks import Leaf, Program, UnsupportedError
from .. import tiles
from ._function import interpreted, jitted
from ._source import INTERPRETER, NAME, source

# jax-triton builds on the private parts of both, so each of its releases works with few of theirs.
_MATCHING = {"jax": ("0.10.", "0.11.", "0.12."), "jax-triton": ("0.3.1",), "triton": ("3.6.",)}
_ADVICE = (
    "implementation='triton' needs jax-triton 0.3.1 and triton 3.6, with jax 0.10 to 0.12 and its CUDA plugin: "
    "pip install jax-triton==0.3.1 'triton==3.6.*' 'jax[cuda13]'."
)


def run(program: Program, leaves: Sequence[Leaf]) -> list[list[jax.Array]]:
    """As `xla.run`. It compiles for the default device, or for Ampere if that is no GPU."""
    _check_versions("jax", "jax-triton", "triton")
    return tiles.run(program, leaves, _launch, narrow=True)


def interpret(program: Program, leaves: Sequence[Leaf]) -> list[list[jax.Array]]:
    """As `xla.run`, in Triton's interpreter on the CPU. It is slow."""
    _check_versions("triton")
    return tiles.run(program, leaves, tiles.on_host(_interpret), narrow=True)


def _check_versions(*packages: str) -> None:
    for package in packages:
        try:
            version = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            raise UnsupportedError(f"{package} is not installed. {_ADVICE}") from None
        if not version.startswith(_MATCHING[package]):
            raise UnsupportedError(f"{package} {version} is installed. {_ADVICE}")


def _launch(kernel: tiles.Kernel, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    try:
        # It empties TRITON_CACHE_DIR, after which nothing else in the process could compile with Triton.
        with mock.patch.dict(os.environ):
            import jax_triton
    except ImportError as error:
        raise UnsupportedError(f"jax-triton does not import beside jax {jax.__version__}. {_ADVICE}") from error
    capability = tiles.capability("8.0")
    return jax_triton.triton_call(
        *operands,
        kernel=jitted(source(kernel, capability)),
        out_shape=[kernel.buffers[i].type for i in kernel.results],
        grid=kernel.tiles,
        name=NAME,
        num_warps=tiles.THREADS // 32,
        compute_capability=capability,
        input_output_aliases={buffer: i for i, buffer in enumerate(kernel.results) if buffer < kernel.operands},
    )


def _interpret(kernel: tiles.Kernel, operands: list[np.ndarray]) -> list[np.ndarray]:
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def pointer(array: np.ndarray) -> Any:
        # The interpreter expects torch tensors, and passes its own values through.
        dtype = tl.pointer_type(getattr(tl, "int1" if array.dtype == bool else array.dtype.name))
        return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), dtype), dtype)

    buffers = operands + [
        np.empty(buffer.type.shape, buffer.port.dtype) for buffer in kernel.buffers[kernel.operands :]
    ]
    results = [buffers[i] for i in kernel.results]
    function = interpreted(source(kernel, INTERPRETER))
    with np.errstate(all="ignore"):
        function[(kernel.tiles,)](*map(pointer, operands + results))
    return results
