"""The addresses and numbers of many scripts in one array of words, and their calls grouped into launches."""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ...backends import tiles
from ._script import FRAME, SCRATCH, WORD, Call, Script

ZERO = FRAME - 1


class Placed(NamedTuple):
    """A call, the variant of its kernel that it needs, and where its row is among the words."""

    call: Call
    variant: Hashable
    row: int


class Frames(NamedTuple):
    """All of the words that stays the same from step to step.

    Attributes:
        offsets: Each word is its offset plus its base.
        bases: For each word, a position among the addresses, the numbers, zero, the words' address and the scratch's.
        scratch: The bytes of temporary memory.
    """

    offsets: np.ndarray
    bases: np.ndarray
    scratch: int

    @classmethod
    def of(cls, scripts: Sequence[Script]) -> "Frames":
        words = sum(script.words for script in scripts)
        offsets, bases = [0] * words, [ZERO] * words
        tensor, number, frame, scratch = 0, sum(script.tensors for script in scripts), 0, 0
        for script in scripts:
            bases[frame : frame + script.numbers] = range(number, number + script.numbers)
            starts = {FRAME: frame * WORD, SCRATCH: scratch}
            for call in script.calls:
                for word, place in enumerate(call.places, frame + call.row + tiles.FIRST_PORT):
                    if place is not None:
                        offsets[word] = place.offset + starts.get(place.slot, 0)
                        bases[word] = place.slot if place.slot in starts else tensor + place.slot
            tensor, number = tensor + script.tensors, number + script.numbers
            frame, scratch = frame + script.words, scratch + script.scratch
        return cls(np.array(offsets), np.array(bases), scratch)

    def send(self, addresses: np.ndarray, numbers: np.ndarray, device: torch.device) -> tuple[torch.Tensor, ...]:
        """The words and the scratch on the current device. `numbers` holds the bits of float32 values."""
        # On a GPU torch frees these in the order of the stream, so they need not outlive the launches' calls.
        staged = torch.empty(len(self.offsets), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        sent = torch.empty(len(self.offsets), dtype=torch.int64, device=device)
        scratch = torch.empty(self.scratch, dtype=torch.uint8, device=device)
        bases = np.concatenate([addresses, numbers, [0, sent.data_ptr(), scratch.data_ptr()]])
        np.add(self.offsets, bases[self.bases], out=staged.numpy())
        return sent.copy_(staged, non_blocking=True), scratch


def launches(scripts: Sequence[Script], variants: Sequence[Sequence[Hashable]]) -> Iterator[list[Placed]]:
    """Groups of calls of one kernel, in an order that keeps each script's. `variants` has one for each call."""
    waiting, frame = [], 0
    for script, chosen in zip(scripts, variants):
        waiting.append(collections.deque(Placed(x, variant, frame + x.row) for x, variant in zip(script.calls, chosen)))
        frame += script.words
    while waiting := [queue for queue in waiting if queue]:
        # The longest goes first, so that the others wait for it and end together.
        call, variant, _ = max(waiting, key=len)[0]
        yield [
            queue.popleft() for queue in waiting if (queue[0].variant, queue[0].call.program) == (variant, call.program)
        ]
