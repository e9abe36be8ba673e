"""The table of addresses and numbers from which Triton's kernels read their work."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...backends import tiles, triton
from ...blocks import Program
from .._tensors import made_current
from ._frames import ZERO, Frames, launches
from ._script import Script

Tiling = tuple[tiles.Tile, tiles.Edges]


class _Part(NamedTuple):
    """One launch: its kernel, its grid, and the position of its index in the table."""

    program: Program
    tiling: Tiling
    grid: tiles.Grid
    position: int


class Table(NamedTuple):
    """The scripts' frames with each leaf's extent and each launch's index, and the launches in order."""

    frames: Frames
    parts: list[_Part]

    @classmethod
    def of(cls, scripts: Sequence[Script], tilings: Sequence[Sequence[Tiling]]) -> "Table":
        """`tilings` has one for each call of each script."""
        frames, parts = Frames.of(scripts), []
        offsets = frames.offsets.tolist()
        for group in launches(scripts, tilings):
            tiling: Any = group[0].variant
            grid = tiles.Grid.of(tiling[0], [placed.call.layout for placed in group])
            for placed, extent in zip(group, grid.extents):
                offsets[placed.row : placed.row + len(extent)] = extent
            parts.append(_Part(group[0].call.program, tiling, grid, len(offsets)))
            offsets += [group[owner].row for owner in grid.owners]
        bases = np.pad(frames.bases, (0, len(offsets) - len(frames.bases)), constant_values=ZERO)
        return cls(frames._replace(offsets=np.array(offsets), bases=bases), parts)

    def run(
        self, launchers: Sequence[triton.Launcher], addresses: np.ndarray, numbers: np.ndarray, device: torch.device
    ) -> None:
        """Sends the table and queues each part."""
        with made_current(device):
            sent, _scratch = self.frames.send(addresses, numbers, device)
            for launch, part in zip(launchers, self.parts):
                launch(part.grid, sent, part.position)
