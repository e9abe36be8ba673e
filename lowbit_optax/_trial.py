"""The default on NVIDIA cards: a Mosaic GPU kernel, once it has agreed with XLA on this card."""

import concurrent.futures
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import backends, get_default_device

from . import pallas, xla
from .blocks import Kind, Layout, Leaf, Port, Program, UnsupportedError


def run(program: Program, leaves: Sequence[Leaf]) -> list[list[jax.Array]]:
    """As `pallas.run`, but raises UnsupportedError if the kernel fails its trial on the default device."""
    outputs = pallas.run(program, leaves)
    device = get_default_device()
    if _is_present(device):
        plain = len(leaves) == 1 and not leaves[0].layout.tail
        if fault := _fault(program, plain, device):
            raise UnsupportedError(f"On first use on {device.device_kind}, the Mosaic GPU kernel {fault}.")
    return outputs


def _is_present(device: jax.Device) -> bool:
    """False when exporting from a machine with no GPU, or compiling for one that is only described."""
    return device.platform == "gpu" and device.client in backends().values()


@functools.cache
def _fault(program: Program, plain: bool, device: jax.Device) -> str | None:
    block = program.block
    shapes = [(32, 4 * block)] if plain else [(21, 2 * block + block // 2 + 1), (19, 3 * block)]
    layouts = [Layout(shape, 1, block) for shape in shapes]
    # The caller is in the middle of a trace. A new thread has none, and no mesh.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(_try, program, layouts, device).result()


def _try(program: Program, layouts: Sequence[Layout], device: jax.Device) -> str | None:
    def compiled(back_end: Callable[..., Any]) -> Callable[[Any], Any]:
        function = jax.jit(lambda operands: back_end(program, list(map(Leaf, layouts, operands))))
        return lambda operands: jax.device_get(function(jax.device_put(operands, device)))

    random = np.random.default_rng(0)
    operands = [[_sample(port, layout, random) for port in program.inputs] for layout in layouts]
    with jax.default_device(device):
        reference = compiled(xla.run)
        # Random words are not valid codes and scales. One step from zero makes some that are.
        for inputs, outputs in zip(operands, reference(operands)):
            for source, output in program.aliases:
                if jnp.issubdtype(inputs[source].dtype, np.integer):
                    inputs[source] = outputs[output]
        try:
            results = compiled(pallas.run)(operands)
        except Exception as error:  # Whatever went wrong, training can go on without the kernel.
            return f"failed ({type(error).__name__}: {error})"
        pairs = zip(jax.tree.leaves(results), jax.tree.leaves(reference(operands)))
        return None if all(agrees(*pair) for pair in pairs) else "disagreed with XLA"


def _sample(port: Port, layout: Layout, random: np.random.Generator) -> np.ndarray:
    if jnp.issubdtype(port.dtype, np.floating):
        least = -1 if port.kind == Kind.ELEMENT else 0.5
        return random.uniform(least, 1, port.shape(layout)).astype(port.dtype)
    return np.full(port.shape(layout), port.kind == Kind.SCALAR, port.dtype)


def agrees(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Whether two results differ by no more than fused multiplies and approximate roots explain.

    Those move a float32, or a scale word that holds one, by a few last bits. Now and then that tips a rounding,
    which moves a code or a 16-bit float to its neighbour, and rarely it changes more: a sign, or a packed byte.
    """
    dtype = expected.dtype
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    if jnp.issubdtype(dtype, np.floating):
        slack = max(1e-4, float(jnp.finfo(dtype).eps)) * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    else:
        slack = 64 if dtype.itemsize == 4 else 0 if dtype == np.bool_ else 1
    return bool(np.isclose(actual, expected, rtol=0, atol=slack, equal_nan=True).mean() >= 0.98)
