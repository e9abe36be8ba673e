"""Runs many parameters' scripts on one device: one table is sent, and calls of the same kernel share a launch."""

import functools

import numpy as np
import torch

from ... import fusion
from ...backends import tiles, triton
from ...blocks import Kind
from . import _kernels
from ._script import Script
from ._table import Table, Tiling

_WIDEST = 16  # bytes in one load


class Batch:
    """Scripts with all their addresses and float32 numbers. Making it compiles what they need, and writes nothing."""

    def __init__(
        self, scripts: tuple[Script, ...], addresses: np.ndarray, numbers: np.ndarray, device: torch.device
    ) -> None:
        self._addresses, self._numbers, self._device = addresses, numbers.view(np.uint32), device
        self._table, self._launchers = _table(scripts, (addresses % _WIDEST).astype(np.uint8).tobytes(), device)

    def __call__(self) -> None:
        """Queues the work on the device's current stream."""
        self._table.run(self._launchers, self._addresses, self._numbers, self._device)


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
