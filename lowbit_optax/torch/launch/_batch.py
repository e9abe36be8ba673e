"""Runs many parameters' scripts on one device: one table is sent, and calls of the same kernel share a launch."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ... import fusion
from ...backends import tiles, triton
from ...blocks import Kind
from .._tensors import made_current
from . import _kernels
from ._script import FRAME, SCRATCH, WORD, Call, Script

_WIDEST = 16  # bytes in one load


class Batch:
    """Scripts with all their addresses and float32 numbers. Making it compiles what they need, and writes nothing."""

    def __init__(
        self, scripts: tuple[Script, ...], addresses: np.ndarray, numbers: np.ndarray, device: torch.device
    ) -> None:
        self._addresses, self._numbers, self._device = addresses, numbers.view(np.uint32), device
        self._table = _table(scripts, (addresses % _WIDEST).astype(np.uint8).tobytes(), device)

    def __call__(self) -> None:
        """Queues the work on the device's current stream."""
        table, device = self._table, self._device
        with made_current(device):
            # torch frees both in the order of the stream, so they need not outlive this call.
            staged = torch.empty(len(table.offsets), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
            sent = torch.empty(len(table.offsets), dtype=torch.int64, device=device)
            scratch = torch.empty(table.scratch, dtype=torch.uint8, device=device)
            bases = np.concatenate([self._addresses, self._numbers, [0, sent.data_ptr(), scratch.data_ptr()]])
            np.add(table.offsets, bases[table.bases], out=staged.numpy())
            sent.copy_(staged, non_blocking=True)
            for launch, grid, index in table.launches:
                launch(grid, sent, index)


class _Table(NamedTuple):
    """All of a table that stays the same from step to step.

    Attributes:
        offsets: Each word is its offset plus its base.
        bases: For each word, a position among the addresses, the numbers, zero, the table's address and the scratch's.
        launches: Each kernel in turn, with its grid and the position of its index.
    """

    offsets: np.ndarray
    bases: np.ndarray
    scratch: int
    launches: list[tuple[triton.Launcher, tiles.Grid, int]]


class _Placed(NamedTuple):
    """A call, the kernel for it, and where its row is in the table."""

    call: Call
    kernel: tuple[tiles.Tile, tiles.Edges]
    row: int


_ZERO = FRAME - 1


@functools.lru_cache(maxsize=256)
def _table(scripts: tuple[Script, ...], misalignments: bytes, device: torch.device) -> _Table:
    words = sum(script.words for script in scripts)
    offsets, bases = [0] * words, [_ZERO] * words
    queues = []
    tensor, number, frame, scratch = 0, len(misalignments), 0, 0
    for script in scripts:
        bases[frame : frame + script.numbers] = range(number, number + script.numbers)
        starts = {FRAME: frame * WORD, SCRATCH: scratch}
        for call in script.calls:
            for word, place in enumerate(call.places, frame + call.row + tiles.FIRST_PORT):
                if place is not None:
                    offsets[word] = place.offset + starts.get(place.slot, 0)
                    bases[word] = place.slot if place.slot in starts else tensor + place.slot
        kernels = _choose_kernels(script, misalignments[tensor : tensor + script.tensors])
        queues.append([_Placed(call, kernel, frame + call.row) for call, kernel in zip(script.calls, kernels)])
        tensor, number = tensor + script.tensors, number + script.numbers
        frame, scratch = frame + script.words, scratch + script.scratch

    launches = []
    for group in _merged(queues):
        tile, edges = group[0].kernel
        grid = tiles.Grid.of(tile, [placed.call.layout for placed in group])
        for placed, extent in zip(group, grid.extents):
            offsets[placed.row : placed.row + len(extent)] = extent  # type: ignore[assignment]
        launches.append((_kernels.launcher(group[0].call.program, tile, edges, device), grid, len(offsets)))
        offsets += [group[owner].row for owner in grid.owners]
    return _Table(np.array(offsets), np.array(bases + [_ZERO] * (len(offsets) - words)), scratch, launches)


@functools.lru_cache(maxsize=4096)
def _choose_kernels(script: Script, misalignments: bytes) -> list[tuple[tiles.Tile, tiles.Edges]]:
    """For each call, the widest loads that its shape and its addresses allow."""
    kernels = []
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
        kernels.append((tile, edges))
    return kernels


def _merged(queues: Sequence[Sequence[_Placed]]) -> Iterator[list[_Placed]]:
    """Groups of calls of one kernel, in an order that keeps each queue's."""
    waiting = [collections.deque(queue) for queue in queues]
    while waiting := [queue for queue in waiting if queue]:
        # The longest goes first, so that the others wait for it and end together.
        call, kernel, _ = max(waiting, key=len)[0]
        yield [
            queue.popleft() for queue in waiting if (queue[0].kernel, queue[0].call.program) == (kernel, call.program)
        ]
