"""Triton's kernels for torch's devices. Each is checked on a sample before it is given a weight."""

import functools
import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...backends import KernelError, check_agreement, tiles, triton
from ...blocks import Kind, Leaf, Program
from ...dispatch import run_on_one_device
from .._tensors import made_current
from ._host import on_host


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
        run = functools.partial(_run, launch, tile, device)
        check_agreement(f"the Triton kernel on {device}", run, reference, program, layouts)
    return launch


def _run(
    launch: triton.Launcher, tile: tiles.Tile, device: torch.device, program: Program, leaves: Sequence[Leaf]
) -> list[list[np.ndarray]]:
    """Runs the kernel on copies of NumPy arrays."""
    grid, ports = tiles.Grid.of(tile, [leaf.layout for leaf in leaves]), tiles.column_ports(program)
    table: list[Any] = []
    tensors = []
    for extent, (layout, operands) in zip(grid.extents, leaves):
        arrays = [
            *map(np.asarray, operands),
            *(np.zeros(port.shape(layout), port.dtype) for port in ports[len(operands) :]),
        ]
        tensors.append([torch.tensor(np.frombuffer(x.tobytes(), np.uint8), device=device) for x in arrays])
        table += extent
        for port, array, tensor in zip(ports, arrays, tensors[-1]):
            table.append(int.from_bytes(array.tobytes(), "little") if port.kind == Kind.SCALAR else tensor.data_ptr())
    index = grid.owners * (tiles.FIRST_PORT + len(ports))
    launch(grid, torch.tensor([*table, *index.tolist()], dtype=torch.int64, device=device), len(table))
    return [
        [
            row[column].cpu().numpy().view(port.dtype).reshape(port.shape(leaf.layout))
            for port, column in zip(program.outputs, tiles.output_columns(program))
        ]
        for leaf, row in zip(leaves, tensors)
    ]
