"""torchao's moments, each a tensor of a class of its own."""

import math

from ..state import Reader, State
from ._blocks import Shape, elements, looked_up, scaled, unpacked


def moment(name: str, parts: State, shape: Shape) -> Reader:
    """`parts` are the attributes of that tensor."""
    codes, scales, size = parts["codes"], parts["scale"], math.prod(shape)
    if tuple(parts["shape"]) != shape:
        raise ValueError(f"{name} has shape {tuple(parts['shape'])}, not {shape}.")
    if not scales.numel() or size % scales.numel():
        raise ValueError(f"{name} has {scales.numel()} scales, which do not divide its {size} values.")
    if codes.is_floating_point():
        levels = elements(name, codes, shape)
    elif codes.numel() < size:
        levels = looked_up(name, unpacked(codes, 4, high_first=True), parts["qmap"], 16)
    else:
        levels = looked_up(name, elements(name, codes, shape), parts["qmap"], 256)
    return scaled(name, shape, levels, scales, size // scales.numel())
