"""bitsandbytes' moments, which are numbered and not named."""

import math
from collections.abc import Sequence
from types import EllipsisType

from ..state import Reader, State, floats
from ._blocks import Shape, elements, looked_up, scaled

_BLOCKS = (256, 2048)  # Old versions had the longer.


def moments(state: State, shape: Shape, expected: Sequence[str]) -> dict[str, Reader]:
    """It does not say what a lone moment is, so that is taken for the one that is `expected`."""

    def moment(number: int, index: int | EllipsisType = ...) -> Reader:
        name = f"state{number}"
        codes = state[name][index]
        if codes.is_floating_point():
            return floats(name, codes, shape)
        scales = state[f"absmax{number}"][index]
        fitting = (block for block in _BLOCKS if math.ceil(codes.numel() / block) == scales.numel())
        levels = looked_up(name, elements(name, codes, shape), state[f"qmap{number}"], 256)
        return scaled(name, shape, levels, scales, next(fitting, _BLOCKS[0]))

    if "state2" not in state:
        return {expected[0] if len(expected) == 1 else "exp_avg": moment(1)}
    if state["state1"].shape == (2, *shape):
        return {"exp_avg": moment(1, 0), "exp_avg_slow": moment(1, 1), "exp_avg_sq": moment(2)}
    return {"exp_avg": moment(1), "exp_avg_sq": moment(2)}
