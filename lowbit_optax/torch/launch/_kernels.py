"""Triton's kernels for torch's devices. Each is checked on a sample before it is given a weight."""

import functools
import importlib.util
from collections.abc import Sequence

import numpy as np
import torch

from ...backends import KernelError, check_agreement, tiles, triton
from ...blocks import Kind, Leaf, Program
from ...dispatch import run_on_one_device
from .._tensors import made_current
from ._host import on_host
from ._places import Place
from ._script import Call, Script
from ._table import Table, Tiling


@functools.cache
def launcher(program: Program, tile: tiles.Tile, edges: tiles.Edges, device: torch.device) -> triton.Launcher:
    """On the CPU it is Triton's interpreter."""
    if not importlib.util.find_spec("triton"):
        raise KernelError(
            f"Stepping weights on {device} needs Triton, which comes with torch's GPU builds for Linux. "
            "Install it, or install JAX's plugin for the GPU and pass implementation='xla'."
        )
    if device.type == "cpu":  # The interpreter pays for each operation, however wide, so it takes a block at once.
        width = max(tile.width, 1 << (program.block // program.parts - 1).bit_length())
        launch = triton.interpreter(tiles.table_kernel(program, tile._replace(width=width), edges))
    else:
        with made_current(device):
            launch = triton.launcher(tiles.table_kernel(program, tile, edges))
    # The CPU kernel compiles much faster than XLA does, but lacks what only the programs for scalars need.
    reference = functools.partial(run_on_one_device, implementation=None if program.blockwise else "xla")
    layouts = edges.samples(program, tile, 2)
    with on_host(), made_current(device):
        run = functools.partial(_run, launch, (tile, edges), device)
        check_agreement(f"the Triton kernel on {device}", run, reference, program, layouts)
    return launch


def _run(
    launch: triton.Launcher, tiling: Tiling, device: torch.device, program: Program, leaves: Sequence[Leaf]
) -> list[list[np.ndarray]]:
    """Runs the kernel on copies of NumPy arrays."""
    ports = tiles.column_ports(program)
    scripts, words, tensors = [], [], []
    for layout, operands in leaves:
        outputs = [np.zeros(port.shape(layout), port.dtype) for port in ports[len(operands) :]]
        arrays = [*map(np.asarray, operands), *outputs]
        tensors.append([torch.tensor(np.frombuffer(x.tobytes(), np.uint8), device=device) for x in arrays])
        # A scalar's word holds its bits, so they take the place of an address.
        for port, array, tensor in zip(ports, arrays, tensors[-1]):
            words.append(int.from_bytes(array.tobytes(), "little") if port.kind == Kind.SCALAR else tensor.data_ptr())
        call = Call(program, layout, 0, [Place.of(slot, array) for slot, array in enumerate(arrays)])
        scripts.append(Script([call], tensors=len(ports), numbers=0, words=tiles.FIRST_PORT + len(ports), scratch=0))
    table = Table.of(scripts, [[tiling]] * len(scripts))
    table.run([launch], np.array(words, np.int64), np.zeros(0, np.uint32), device)
    return [
        [
            row[column].cpu().numpy().view(port.dtype).reshape(port.shape(leaf.layout))
            for port, column in zip(program.outputs, tiles.output_columns(program))
        ]
        for leaf, row in zip(leaves, tensors)
    ]
