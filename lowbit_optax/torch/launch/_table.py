"""The table of addresses and numbers from which Triton's kernels read their work."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ...backends import tiles, triton
from ...blocks import Program
from .._tensors import made_current
from ._script import FRAME, SCRATCH, WORD, Call, Script

Tiling = tuple[tiles.Tile, tiles.Edges]
_ZERO = FRAME - 1


class _Part(NamedTuple):
    """One launch: its kernel, its grid, and the position of its index in the table."""

    program: Program
    tiling: Tiling
    grid: tiles.Grid
    position: int


class _Placed(NamedTuple):
    """A call, its tiling, and where its row is in the table."""

    call: Call
    tiling: Tiling
    row: int


class Table(NamedTuple):
    """All of a table that stays the same from step to step.

    Attributes:
        offsets: Each word is its offset plus its base.
        bases: For each word, a position among the addresses, the numbers, zero, the table's address and the scratch's.
        scratch: The bytes of temporary memory.
        parts: The launches, in order.
    """

    offsets: np.ndarray
    bases: np.ndarray
    scratch: int
    parts: list[_Part]

    @classmethod
    def of(cls, scripts: Sequence[Script], tilings: Sequence[Sequence[Tiling]]) -> "Table":
        """`tilings` has one for each call of each script."""
        words = sum(script.words for script in scripts)
        offsets, bases = [0] * words, [_ZERO] * words
        queues = []
        tensor, number, frame, scratch = 0, sum(script.tensors for script in scripts), 0, 0
        for script, chosen in zip(scripts, tilings):
            bases[frame : frame + script.numbers] = range(number, number + script.numbers)
            starts = {FRAME: frame * WORD, SCRATCH: scratch}
            for call in script.calls:
                for word, place in enumerate(call.places, frame + call.row + tiles.FIRST_PORT):
                    if place is not None:
                        offsets[word] = place.offset + starts.get(place.slot, 0)
                        bases[word] = place.slot if place.slot in starts else tensor + place.slot
            queues.append([_Placed(call, tiling, frame + call.row) for call, tiling in zip(script.calls, chosen)])
            tensor, number = tensor + script.tensors, number + script.numbers
            frame, scratch = frame + script.words, scratch + script.scratch

        parts = []
        for group in _merged(queues):
            call, tiling, _ = group[0]
            grid = tiles.Grid.of(tiling[0], [placed.call.layout for placed in group])
            for placed, extent in zip(group, grid.extents):
                offsets[placed.row : placed.row + len(extent)] = extent  # type: ignore[assignment]
            parts.append(_Part(call.program, tiling, grid, len(offsets)))
            offsets += [group[owner].row for owner in grid.owners]
        return cls(np.array(offsets), np.array(bases + [_ZERO] * (len(offsets) - words)), scratch, parts)

    def run(
        self, launchers: Sequence[triton.Launcher], addresses: np.ndarray, numbers: np.ndarray, device: torch.device
    ) -> None:
        """Sends the table and queues each part. `numbers` holds the bits of float32 values."""
        with made_current(device):
            # torch frees both in the order of the stream, so they need not outlive this call.
            staged = torch.empty(len(self.offsets), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
            sent = torch.empty(len(self.offsets), dtype=torch.int64, device=device)
            scratch = torch.empty(self.scratch, dtype=torch.uint8, device=device)
            bases = np.concatenate([addresses, numbers, [0, sent.data_ptr(), scratch.data_ptr()]])
            np.add(self.offsets, bases[self.bases], out=staged.numpy())
            sent.copy_(staged, non_blocking=True)
            for launch, part in zip(launchers, self.parts):
                launch(part.grid, sent, part.position)


def _merged(queues: Sequence[Sequence[_Placed]]) -> Iterator[list[_Placed]]:
    """Groups of calls of one kernel, in an order that keeps each queue's."""
    waiting = [collections.deque(queue) for queue in queues]
    while waiting := [queue for queue in waiting if queue]:
        # The longest goes first, so that the others wait for it and end together.
        call, tiling, _ = max(waiting, key=len)[0]
        yield [
            queue.popleft() for queue in waiting if (queue[0].tiling, queue[0].call.program) == (tiling, call.program)
        ]
