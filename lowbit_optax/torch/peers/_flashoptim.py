"""FlashOptim's moments and error bits, and the settings that its files leave out."""

import warnings
from collections.abc import Iterable, Mapping

import torch

from .._tensors import whole
from ..state import DITHER, Group, Reader, State, pieces, residual_unit
from ._blocks import Shape, elements, scaled

_MARK = "master_bytewidth"  # Each of its groups has this key.
UNRECORDED = ("decouple_lr", "nesterov", "sgdw")
_GROUP = 32


def moment(name: str, codes: torch.Tensor, scales: torch.Tensor, shape: Shape) -> Reader:
    flat = elements(name, codes, shape)
    if scales.dtype == torch.bfloat16:  # Beside bfloat16 weights the float16 scales are saved as their bits.
        scales = scales.view(torch.float16)
    if codes.dtype == torch.uint8:
        roots = scaled(name, shape, lambda start, stop: flat(start, stop).float() / 255, scales, _GROUP)
        return lambda rows: roots(rows).square()
    if codes.dtype != torch.int8:
        raise ValueError(f"The codes of {name} are {codes.dtype}, not bytes.")

    def levels(start: int, stop: int) -> torch.Tensor:
        companded = flat(start, stop).float() / 127
        return companded / (2 - companded.abs())

    return scaled(name, shape, levels, scales, _GROUP)


def residual(errors: torch.Tensor, weight: torch.Tensor) -> Reader:
    """One-byte errors are saved as their values in the weights' type, and two-byte errors as their bits."""
    parts = (errors[rows].float() for rows in pieces(errors.shape))
    is_one_byte = errors.dtype != torch.int16 and all(((x == x.round()) & (x.abs() <= 127)).all() for x in parts)
    levels, worth = (errors, 1.0) if is_one_byte else (errors.view(torch.int16), 127 / 32767)
    weight = whole(weight.detach())
    return lambda rows: levels[rows].float() * worth * residual_unit(weight[rows])


def is_flashoptim(group: Group, states: Iterable[State]) -> bool:
    """A state dict of ours may have inherited the group's keys."""
    return _MARK in group and not any(DITHER in state for state in states)


def flashoptim_hyperparameters(saved: Group, ours: Group, told: Mapping[str, bool]) -> Group:
    """The saved group in our terms. `told` has what the user has said of the settings that it does not record."""
    group = {name: value for name, value in saved.items() if name not in (_MARK, "quantize")}
    is_sgd, decay = "dampening" in saved, saved.get("weight_decay")
    if is_sgd and "nesterov" in told:
        group["nesterov"] = told["nesterov"]
    elif is_sgd and saved["momentum"] and not ours.get("nesterov"):
        warnings.warn(f"{_question('nesterov', 'it used Nesterov momentum')} For now it is off.", stacklevel=2)
    if decay and is_sgd:
        if "sgdw" not in told:
            raise ValueError(_question("sgdw", "it was FlashSGDW, and not FlashSGD"))
        if told["sgdw"]:
            raise ValueError("FlashSGDW's weight decay is decoupled, and SGD's is not, so it would take other steps.")
    elif decay and ours.get("decoupled_weight_decay", True):
        if "decouple_lr" not in told:
            raise ValueError(_question("decouple_lr", "it had decouple_lr=True"))
        if told["decouple_lr"]:
            group["weight_decay"] = decay / saved["initial_lr"]
    return group


def _question(name: str, whether: str) -> str:
    return (
        f"FlashOptim's state dict does not record whether {whether}, and the steps depend on it. "
        f"Say so with load_state_dict(state_dict, flashoptim={{'{name}': False}}), or True."
    )
