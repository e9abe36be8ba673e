"""Reads one parameter's state as torch.optim, bitsandbytes, torchao, lpmm, FlashOptim or torchdistx saved it."""

import re
from collections.abc import Sequence

import torch

from .._tensors import real_shape
from ..state import (
    DITHER,
    MOMENTS,
    NON_NEGATIVE,
    STEP,
    Reader,
    State,
    Values,
    count,
    floats,
    is_ours,
    pieces,
    values_of,
)
from . import _bitsandbytes, _flashoptim, _lpmm, _torchao
from ._blocks import Shape
from ._files import BITSANDBYTES

COMPENSATION = "compensation"  # torchdistx's name for the residual
# The last two are Adamax's and Adadelta's, which must not pass for those of a rule that lacks them.
_MOMENTS = (*MOMENTS, "exp_inf", "acc_delta")
_PARTS = re.compile(rf"(state|absmax|qmap|max|new_max)[12]|unorm_vec|.+(::.+|{_lpmm.SUFFIX})|exp_avg_sq_(row|col)")


def is_read(key: object) -> bool:
    """Whether the key is some optimizer's own, and not one that a wrapper or a user has added."""
    if is_ours(key, _MOMENTS) or key in (BITSANDBYTES, COMPENSATION, "error_bits"):
        return True
    return isinstance(key, str) and bool(_PARTS.fullmatch(key))


def has_codes(state: object) -> bool:
    if isinstance(state, dict):
        return any(map(has_codes, state.values()))
    return isinstance(state, torch.Tensor) and (state.itemsize == 1 or (state.dtype == torch.int32 and state.ndim > 0))


def other_rule(state: State, *, has_trust_ratio: bool) -> str:
    """How the optimizer that made this `plain` state steps otherwise than ours, or ""."""
    if "unorm_vec" in state or (has_trust_ratio and "state1" in state):
        return "bitsandbytes' LAMB and LARS cap the norm of a step, where Optax's scale it to the weight's"
    if "exp_avg_sq_row" in state:
        return "lpmm factors the second moment before each step, and bits='factored' after it"
    return ""


def read(state: State, weight: torch.Tensor, expected: Sequence[str]) -> Values:
    """The values in a state of ours, or in a `plain` one of a peer's.

    Args:
        state: One parameter's state, with only the keys that `is_read` takes.
        weight: The parameter.
        expected: The moments that the reader keeps.
    """
    if DITHER in state:
        return values_of(state, weight)
    shape = real_shape(weight)
    try:
        moments, residual = _moments(state, shape, expected), _residual(state, weight)
        for name, reader in moments.items():
            _check(name, reader, shape)
        if residual:
            _check("The rounding residual", residual, shape)
    except KeyError as error:
        raise ValueError(f"{error} is missing.") from None
    except (AttributeError, IndexError, RuntimeError, TypeError) as error:
        raise ValueError(f"It is damaged: {error}") from None
    return Values({STEP: count(STEP, state[STEP])} if STEP in state else {}, moments, residual)


def _moments(state: State, shape: Shape, expected: Sequence[str]) -> dict[str, Reader]:
    if "state1" in state:
        return _bitsandbytes.moments(state, shape, expected)
    if any(key.endswith(_lpmm.SUFFIX) for key in state):
        return _lpmm.moments(state, shape)
    moments = {}
    for name in _MOMENTS:
        if f"{name}::quantized" in state:
            moments[name] = _flashoptim.moment(name, state[f"{name}::quantized"], state[f"{name}::scales"], shape)
        elif isinstance(state.get(name), dict):
            moments[name] = _torchao.moment(name, state[name], shape)
        elif name in state:
            moments[name] = floats(name, state[name], shape)
    return moments


def _residual(state: State, weight: torch.Tensor) -> Reader | None:
    if "error_bits" in state:
        return _flashoptim.residual(state["error_bits"], weight)
    return floats(COMPENSATION, state[COMPENSATION], real_shape(weight)) if COMPENSATION in state else None


def _check(name: str, reader: Reader, shape: Shape) -> None:
    for rows in pieces(shape):
        values, expected = reader(rows), torch.empty(shape, device="meta")[rows]
        if values.shape != expected.shape:
            raise ValueError(f"{name} does not have shape {shape}.")
        if not values.isfinite().all():
            raise ValueError(f"{name} has values that are not finite.")
        if name in NON_NEGATIVE and (values < 0).any():
            raise ValueError(f"{name} has negative values.")
