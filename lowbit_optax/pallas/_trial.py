"""The default on NVIDIA cards: a Mosaic GPU kernel, once it has agreed with XLA on this card."""

import concurrent.futures
import functools
from collections.abc import Sequence

import jax
from jax.extend.backend import backends, get_default_device

from ..backends import check_agreement, tiles, xla
from ..blocks import Layout, Leaf, Program
from . import _run


def run_checked(program: Program, leaves: Sequence[Leaf]) -> list[list[jax.Array]]:
    """As `run`, but raises KernelError if a kernel like this one fails its trial on the default device."""
    device = get_default_device()
    if _is_present(device):
        _run.check_support()
        layouts = [leaf.layout for leaf in leaves]
        tile = tiles.choose_tile(program, layouts, narrow=False)
        _try_once(program, tiles.Edges.of(program, tile, layouts).samples(program, tile, len(leaves)), device)
    return _run.run(program, leaves)


def _is_present(device: jax.Device) -> bool:
    """False when exporting from a machine with no GPU, or compiling for one that is only described."""
    return device.platform == "gpu" and device.client in backends().values()


@functools.cache
def _try_once(program: Program, layouts: tuple[Layout, ...], device: jax.Device) -> None:
    def kernel(program: Program, leaves: Sequence[Leaf]) -> list[list[jax.Array]]:
        function = jax.jit(lambda operands: _run.run(program, list(map(Leaf, layouts, operands))))
        return jax.device_get(function([leaf.operands for leaf in leaves]))

    def check() -> None:
        with jax.default_device(device):
            check_agreement(f"the Mosaic GPU kernel on {device.device_kind}", kernel, xla.run, program, layouts)

    # The caller is in the middle of a trace. A new thread has none, and no mesh.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(check).result()
