"""Reads one parameter's state as torch.optim, bitsandbytes, torchao, lpmm, FlashOptim or torchdistx saved it.

Every table is the checkpoint's own, so a peer's change of codebook cannot be misread.
"""

import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._tensors import whole
from ..state import DITHER, RESIDUAL, STEP, Values, residual_unit
from ..state import read as read_ours

_NON_NEGATIVE = ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum")
_BITSANDBYTES_BLOCKS = (256, 2048)
_LPMM_GROUP, _FLASHOPTIM_GROUP = 128, 32


def has_codes(state: Any) -> bool:
    if isinstance(state, dict):
        return any(map(has_codes, state.values()))
    return isinstance(state, torch.Tensor) and state.itemsize == 1


def read(state: Mapping[str, Any], weight: torch.Tensor, moments: Sequence[str]) -> Values:
    """The values in a state of ours, or in a `plain` one of a peer's.

    Args:
        state: One parameter's state.
        weight: The parameter.
        moments: The names that the reader expects. bitsandbytes does not say what a lone moment is.
    """
    if DITHER in state:
        return read_ours(state, weight)
    shape = tuple(weight.shape)
    try:
        if "state1" in state:
            values = _bitsandbytes(state, shape, moments)
        elif "exp_avg_qstate" in state:
            values = _lpmm(state, shape)
        else:
            values = _by_name(state, weight)
    except KeyError as error:
        raise ValueError(f"{error} is missing.") from None
    except (AttributeError, IndexError, RuntimeError, TypeError) as error:
        raise ValueError(f"It is damaged: {error}") from None
    for name, value in values.items():
        if value.shape != shape:
            raise ValueError(f"{name} has shape {tuple(value.shape)}, not {shape}.")
        if not value.isfinite().all() or (name in _NON_NEGATIVE and (value < 0).any()):
            raise ValueError(f"{name} has values that are {'negative or ' * (name in _NON_NEGATIVE)}not finite.")
    if STEP in state or list(values) == ["momentum_buffer"]:  # torch's SGD keeps no count, and has stepped.
        values[STEP] = _count(state.get(STEP, 1))
    return values


def _count(step: Any) -> torch.Tensor:
    step = step.item() if isinstance(step, torch.Tensor) and step.numel() == 1 else step
    if not (isinstance(step, numbers.Real) and 0 <= float(step) < 2**31 and step == int(float(step))):
        raise ValueError(f"Its step is {step!r}, which is no count.")
    return torch.tensor(int(float(step)), dtype=torch.int32, device="cpu")


def _by_name(state: Mapping[str, Any], weight: torch.Tensor) -> Values:
    """torch.optim, torchdistx, torchao and FlashOptim all name their moments as torch does."""
    values, shape = {}, tuple(weight.shape)
    for key, value in state.items():
        name, _, part = key.partition("::")
        if part == "quantized":
            values[name] = _flashoptim(name, value, state[f"{name}::scales"])
        elif name == "error_bits":
            values[RESIDUAL] = _flashoptim_residual(value, weight)
        elif isinstance(value, dict):
            values[name] = _torchao(name, value, shape)
        elif name != STEP and not part:
            values[RESIDUAL if name == "compensation" else name] = _floats(name, value)
    return values


def _bitsandbytes(state: Mapping[str, Any], shape: tuple[int, ...], moments: Sequence[str]) -> Values:
    def moment(number: int, index: Any = ...) -> torch.Tensor:
        name = f"state{number}"
        codes = state[name][index]
        if codes.is_floating_point():
            return codes.float()
        scales = state[f"absmax{number}"][index]
        fitting = (block for block in _BITSANDBYTES_BLOCKS if math.ceil(codes.numel() / block) == scales.numel())
        levels = _look_up(name, codes, state[f"qmap{number}"], 256)
        return _scaled(name, levels, scales, next(fitting, _BITSANDBYTES_BLOCKS[0]))

    if "state2" not in state:
        return {moments[0] if len(moments) == 1 else "exp_avg": moment(1)}
    if state["state1"].shape == (2, *shape):
        return {"exp_avg": moment(1, 0), "exp_avg_slow": moment(1, 1), "exp_avg_sq": moment(2)}
    return {"exp_avg": moment(1), "exp_avg_sq": moment(2)}


def _torchao(name: str, parts: Mapping[str, Any], shape: tuple[int, ...]) -> torch.Tensor:
    codes, scales = parts["codes"], parts["scale"]
    if tuple(parts["shape"]) != shape:
        raise ValueError(f"{name} has shape {tuple(parts['shape'])}, not {shape}.")
    if codes.is_floating_point():
        levels = codes.float()
    elif codes.numel() < math.prod(shape):
        levels = _look_up(name, torch.stack([codes >> 4, codes & 15], -1), parts["qmap"], 16)
    else:
        levels = _look_up(name, codes, parts["qmap"], 256)
    if not scales.numel() or levels.numel() % scales.numel():
        raise ValueError(f"{name} has {scales.numel()} scales, which do not divide its {levels.numel()} values.")
    return _scaled(name, levels.reshape(shape), scales, levels.numel() // scales.numel())


def _lpmm(state: Mapping[str, Any], shape: tuple[int, ...]) -> Values:
    def moment(name: str) -> torch.Tensor:
        codes, size = state[name], math.prod(shape)
        if codes.is_floating_point():
            return codes.float()
        table, overhead = state[f"{name}_qstate"]["qmap"], state[f"{name}_qstate"]["overhead"]
        codes = codes.flatten().view(torch.uint8) if codes.dtype == torch.int8 else codes.flatten()
        if codes.dtype == torch.uint8 and len(table) == 16:
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten()
        elif codes.dtype == torch.uint8 and len(table) != 256:
            raise ValueError(f"{name} has a table of {len(table)} levels. Only lpmm's 4 and 8 bits can be read.")
        levels = _look_up(name, codes[:size], table, len(table)).reshape(shape)
        if "max_dims" in overhead:
            return levels * functools.reduce(torch.minimum, overhead["max_dims"]).float()
        scaled_shape = overhead.get("scaled_shape", [_LPMM_GROUP])
        return _scaled(name, levels, overhead["max1"], size if overhead["max1"].numel() == 1 else scaled_shape[-1])

    if "exp_avg_sq_row" not in state:
        return {name: moment(name) for name in ("exp_avg", "exp_avg_sq")}
    rows, columns = state["exp_avg_sq_row"].float(), state["exp_avg_sq_col"].float()
    shares = rows / rows.mean(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    return {"exp_avg": moment("exp_avg"), "exp_avg_sq": shares.unsqueeze(-1) * columns.unsqueeze(-2)}


def _flashoptim(name: str, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    if codes.dtype == torch.uint8:
        return _scaled(name, codes.float() / 255, scales, _FLASHOPTIM_GROUP).square()
    if codes.dtype != torch.int8:
        raise ValueError(f"The codes of {name} are {codes.dtype}, not bytes.")
    companded = codes.float() / 127
    return _scaled(name, companded / (2 - companded.abs()), scales, _FLASHOPTIM_GROUP)


def _flashoptim_residual(errors: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """One-byte errors are saved as their values in the weights' type, and two-byte errors as their bits."""
    levels = errors.float()
    if errors.dtype == torch.int16 or not ((levels == levels.round()) & (levels.abs() <= 127)).all():
        levels = errors.view(torch.int16).float() * (127 / 32767)
    return levels * residual_unit(whole(weight))


def _floats(name: str, tensor: Any) -> torch.Tensor:
    if not (isinstance(tensor, torch.Tensor) and tensor.is_floating_point()):
        raise ValueError(f"{name} is {getattr(tensor, 'dtype', type(tensor).__name__)}, not a tensor of floats.")
    return tensor.float()


def _look_up(name: str, codes: torch.Tensor, table: torch.Tensor, levels: int) -> torch.Tensor:
    if table.shape != (levels,):
        raise ValueError(f"The table of {name} has shape {tuple(table.shape)}, not ({levels},).")
    return table.float()[codes.int()]


def _scaled(name: str, levels: torch.Tensor, scales: torch.Tensor, block: int) -> torch.Tensor:
    """Blocks run over the flattened tensor, and the last may be short."""
    size = levels.numel()
    if scales.numel() != math.ceil(size / block):
        raise ValueError(f"{name} has {scales.numel()} scales for {size} values in blocks of {block}.")
    return levels * scales.float().flatten().repeat_interleave(block)[:size].reshape(levels.shape)
