"""Serves many leaves with few kernels."""

import functools
import math
from collections.abc import Callable, Sequence

import jax

from ..blocks import Layout, Leaf, Port, Program
from ._kernel import Buffer, Kernel
from ._leaves import among
from ._lower import Edges, choose_tile, lower

_MAX_POINTERS = 500  # A CUDA kernel's parameters may take 4 KB.

Launch = Callable[[Kernel, Sequence[jax.Array]], Sequence[jax.Array]]


def run(program: Program, leaves: Sequence[Leaf], launch: Launch, *, narrow: bool = False) -> list[list[jax.Array]]:
    """Returns each leaf's outputs, in the shapes that the ports name.

    Args:
        program: What to compute.
        leaves: What to compute it on.
        launch: Runs a kernel on its flat operands and returns its flat results.
        narrow: Whether the kernel's values must be a power of two wide.
    """
    most = max(_MAX_POINTERS // len(program.inputs + program.outputs), 1)
    size = math.ceil(len(leaves) / math.ceil(len(leaves) / most))  # Equal groups may share a kernel.
    outputs = []
    for first in range(0, len(leaves), size):
        group = leaves[first : first + size]
        kernel = _kernel(program, tuple(leaf.layout for leaf in group), narrow)
        results = iter(launch(kernel, [operand.reshape(-1) for leaf in group for operand in leaf.operands]))
        outputs += [[next(results).reshape(port.shape(leaf.layout)) for port in program.outputs] for leaf in group]
    return outputs


@functools.lru_cache(maxsize=256)
def _kernel(program: Program, layouts: tuple[Layout, ...], narrow: bool) -> Kernel:
    buffers: list[Buffer] = []

    def add(port: Port, layout: Layout) -> int:
        buffers.append(Buffer(port, layout))
        return len(buffers) - 1

    inputs = [[add(port, layout) for port in program.inputs] for layout in layouts]
    operands = len(buffers)
    sources = {output: source for source, output in program.aliases}
    outputs = [
        [read[sources[i]] if i in sources else add(port, layout) for i, port in enumerate(program.outputs)]
        for layout, read in zip(layouts, inputs)
    ]
    tile = choose_tile(program, layouts, narrow=narrow)
    find = functools.partial(among, layouts=layouts)
    return Kernel(
        tile=tile,
        tiles=sum(map(tile.count, layouts)),
        buffers=tuple(buffers),
        operands=operands,
        results=tuple(buffer for written in outputs for buffer in written),
        ops=lower(program, tile, Edges.of(program, layouts), find, list(zip(*inputs)), list(zip(*outputs))),
    )
