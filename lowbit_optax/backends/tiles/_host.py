"""Runs a kernel's interpreter from inside a program compiled for the CPU."""

import concurrent.futures
from collections.abc import Callable, Sequence

import jax
import numpy as np

from ._kernel import Kernel
from ._run import RunKernel

# Both interpreters keep global state, so they take turns. A thread of their own also has none of the caller's meshes.
_interpreter = concurrent.futures.ThreadPoolExecutor(1, "lowbit_optax_interpreter")


def on_host(interpret: Callable[[Kernel, list[np.ndarray]], Sequence[np.ndarray]]) -> RunKernel:
    """A launch that calls `interpret` with copies of the operands, when the program runs."""

    def launch(kernel: Kernel, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
        def call(*arrays: jax.Array) -> Sequence[np.ndarray]:
            return _interpreter.submit(interpret, kernel, [np.array(x) for x in arrays]).result()

        return jax.pure_callback(call, [kernel.buffers[i].type for i in kernel.results], *operands)

    return launch
