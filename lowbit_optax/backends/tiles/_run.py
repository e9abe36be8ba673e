"""Serves many leaves with few kernels."""

import functools
import math
from collections.abc import Callable, Sequence

import jax

from ...blocks import Layout, Leaf, Op, Port, Program, apply, hoist_scalars
from ._kernel import Buffer, Edges, Kernel
from ._leaves import among
from ._lower import choose_tile, lower

_MAX_POINTERS = 500  # A CUDA kernel's parameters may take 4 KB.

RunKernel = Callable[[Kernel, Sequence[jax.Array]], Sequence[jax.Array]]


def run(program: Program, leaves: Sequence[Leaf], launch: RunKernel, *, narrow: bool = False) -> list[list[jax.Array]]:
    """Returns each leaf's outputs, in the shapes that the ports name.

    Args:
        program: What to compute.
        leaves: What to compute it on.
        launch: Runs a kernel on its flat operands and returns its flat results.
        narrow: Whether the kernel's values must be a power of two wide.
    """
    if len(leaves) == 1:  # Leaves that share a launch are too small to gain by it.
        ((layout, operands),) = leaves
        program, operands = hoist_scalars(program, operands, _compute)
        leaves = [Leaf(layout, operands)]
    shared = sum(port.shared for port in program.inputs)
    most = max((_MAX_POINTERS - shared) // (len(program.inputs + program.outputs) - shared), 1)
    size = math.ceil(len(leaves) / math.ceil(len(leaves) / most))  # Equal groups may share a kernel.
    outputs = []
    for first in range(0, len(leaves), size):
        group = leaves[first : first + size]
        kernel = _kernel(program, tuple(leaf.layout for leaf in group), narrow)
        own = [x for leaf in group[1:] for port, x in zip(program.inputs, leaf.operands) if not port.shared]
        results = iter(launch(kernel, [x.reshape(-1) for x in (*group[0].operands, *own)]))
        outputs += [[next(results).reshape(port.shape(leaf.layout)) for port in program.outputs] for leaf in group]
    return outputs


def _compute(op: Op, args: Sequence[jax.Array]) -> jax.Array:
    return jax.numpy.asarray(op.constant) if op.name == "const" else apply(op, [x.reshape(()) for x in args])


@functools.lru_cache(maxsize=256)
def _kernel(program: Program, layouts: tuple[Layout, ...], narrow: bool) -> Kernel:
    buffers: list[Buffer] = []

    def add(port: Port, layout: Layout) -> int:
        buffers.append(Buffer(port, layout))
        return len(buffers) - 1

    inputs = [[add(port, layouts[0]) for port in program.inputs]]
    inputs += [
        [i if port.shared else add(port, layout) for i, port in enumerate(program.inputs)] for layout in layouts[1:]
    ]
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
        ops=lower(program, tile, Edges.of(program, tile, layouts), find, list(zip(*inputs)), list(zip(*outputs))),
    )
