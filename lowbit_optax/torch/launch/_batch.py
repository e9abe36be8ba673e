"""Runs many parameters' scripts on one device: one table is sent, and calls of the same kernel share a launch."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from ... import fusion
from ...backends import cpu, tiles, triton
from ...blocks import Kind
from . import _kernels
from ._frames import Frames, Placed, launches
from ._script import Script
from ._table import Table, Tiling

_WIDEST = 16  # bytes in one load

# Compiles what scripts need, given all their addresses and float32 numbers, and returns the function that runs them.
Launcher = Callable[[tuple[Script, ...], np.ndarray, np.ndarray, torch.device], Callable[[], None]]


def in_triton(
    scripts: tuple[Script, ...], addresses: np.ndarray, numbers: np.ndarray, device: torch.device
) -> Callable[[], None]:
    """The work is queued on the device's current stream."""
    table, launchers = _table(scripts, (addresses % _WIDEST).astype(np.uint8).tobytes(), device)
    return functools.partial(table.run, launchers, addresses, numbers.view(np.uint32), device)


def in_cpu_kernels(
    scripts: tuple[Script, ...], addresses: np.ndarray, numbers: np.ndarray, device: torch.device
) -> Callable[[], None]:
    """The work is done when the function returns."""
    frames, launch = _for_cpu(scripts)

    def run() -> None:
        words, _scratch = frames.send(addresses, numbers.view(np.uint32), device)
        launch(words.data_ptr())

    return run


@functools.lru_cache(maxsize=1024)
def _for_cpu(scripts: tuple[Script, ...]) -> tuple[Frames, cpu.Launches]:
    def slots(placed: Placed) -> list[tuple[int, int]]:
        program, first = placed.call.program, placed.row + tiles.FIRST_PORT
        read = [(cpu.WORD if x.kind == Kind.SCALAR else cpu.ADDRESS, first + i) for i, x in enumerate(program.inputs)]
        return read + [(cpu.ADDRESS, first + column) for column in tiles.output_columns(program)]

    groups = launches(scripts, [[None] * len(script.calls) for script in scripts])
    work = [(x[0].call.program, [placed.call.layout for placed in x], list(map(slots, x))) for x in groups]
    return Frames.of(scripts), cpu.Launches(work)


@functools.lru_cache(maxsize=256)
def _table(
    scripts: tuple[Script, ...], misalignments: bytes, device: torch.device
) -> tuple[Table, list[triton.Launcher]]:
    """The table for these scripts, and a checked launcher for each of its launches."""
    tilings, first = [], 0
    for script in scripts:
        tilings.append(_choose_tilings(script, misalignments[first : first + script.tensors]))
        first += script.tensors
    table = Table.of(scripts, tilings)
    return table, [_kernels.launcher(part.program, *part.tiling, device) for part in table.parts]


@functools.lru_cache(maxsize=4096)
def _choose_tilings(script: Script, misalignments: bytes) -> list[Tiling]:
    """For each call, the widest loads that its shape and its addresses allow."""
    tilings = []
    for program, layout, _, places in script.calls:
        tile = tiles.choose_tile(program, [layout], narrow=True)
        edges = tiles.Edges.of(program, tile, [layout])
        is_aligned = not any(
            misalignments[place.slot] % (tile.vector * port.dtype.itemsize)
            for port, place in zip(tiles.column_ports(program), places)
            if port.kind == Kind.ELEMENT and place is not None and place.slot >= 0
        )
        # One kernel takes anything. Another would cost more to launch than it saves on a small leaf.
        if not is_aligned or (any(edges) and layout.size < fusion.SMALL):
            tile = tiles.choose_tile(program, [layout], narrow=True, widest=1)
            edges = edges._replace(padded=True, ragged=True)
        tilings.append((tile, edges))
    return tilings
