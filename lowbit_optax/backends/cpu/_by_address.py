"""Runs kernels on memory that JAX does not own. XLA only lends its threads, so no shape needs compiling for."""

import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np

from ...blocks import Layout, Program
from . import _llvm
from ._kernel import generate
from ._run import Slots, is_ragged, register, table_of


class Launches:
    """Programs to run one after another, each on some leaves whose slots are all ADDRESS or WORD.

    Raises:
        UnsupportedError: If there is no CPU kernel for this processor or this jaxlib.
    """

    def __init__(self, launches: Iterable[tuple[Program, Sequence[Layout], Slots]]) -> None:
        self._call, self._tables, pairs = _caller(), [], []
        for program, layouts, slots in launches:
            self._tables.append(table_of(program, layouts, slots))
            pairs += [_kernel(program, is_ragged(program, layouts)), self._tables[-1].ctypes.data]
        self._list = np.array([*pairs, 0], np.uint64)

    def __call__(self, words: int) -> None:
        """Runs them all, given the address of the words."""
        done = self._call(np.array([words, self._list.ctypes.data], np.uint64).view(np.uint32))
        np.asarray(done)  # Unlike block_until_ready, Ctrl-C cannot end this wait and free memory that is in use.


@functools.cache
def _kernel(program: Program, ragged: bool) -> int:
    return _llvm.address_of("blocks", generate(program, ragged, _llvm.vector_width()))


@functools.cache
def _caller() -> Callable[[np.ndarray], jax.Array]:
    call = jax.jit(jax.ffi.ffi_call(register(""), jax.ShapeDtypeStruct((), np.uint32)))

    def on_host(addresses: np.ndarray) -> jax.Array:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return call(addresses)

    return on_host
