"""AnyPrecision AdamW: AdamW with a type for each part of its state."""

from __future__ import annotations

import dataclasses
from typing import Unpack

import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from .._options import Bits, Config, RoundingOptions, Width
from .._quantize import Quantizer
from .._rounding import HALVES, Rounding
from ._inject import injectable
from ._types import Mask, ScalarOrSchedule

# A squared gradient underflows plain float16, so float16 state gets the 16-bit formats that have block scales.
_WIDTHS: dict[str, Width] = {"float32": 32, "bfloat16": "bfloat16", "float16": 16}


@injectable
def anyprecision_adamw(
    learning_rate: ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Mask | None = None,
    *,
    momentum_dtype: DTypeLike = "float32",
    variance_dtype: DTypeLike = "bfloat16",
    use_kahan_summation: bool = False,
    compensation_buffer_dtype: DTypeLike = "bfloat16",
    **options: Unpack[RoundingOptions],
) -> optax.GradientTransformationExtraArgs:
    """AdamW with a type for each part of its state.

    16-bit moments are dithered, so a bfloat16 variance decays. Weight decay is part of the update, and so goes through
    the compensation.

    Args:
        learning_rate: The size of a step, or a schedule that gives it from the count of steps.
        b1: The decay of the momentum, `mu`.
        b2: The decay of the variance, `nu`.
        eps: Added to the root of `nu`, so that nothing is divided by zero.
        weight_decay: The share of each weight that a step takes away, times the learning rate.
        mask: The parameters that decay: a tree of booleans, or a function from the parameters to one.
        momentum_dtype: float32, bfloat16 or float16.
        variance_dtype: Likewise.
        use_kahan_summation: Whether to carry what rounding takes from each weight into the next step.
        compensation_buffer_dtype: The type that it is carried in.
        **options: Those of `quantize`, but for `bits`.

    Returns:
        `optax.adamw` under `quantize`.

    Example:
        >>> import lowbit_optax as lowbit
        >>> tx = lowbit.anyprecision_adamw(1e-3, momentum_dtype="bfloat16", use_kahan_summation=True)
    """
    rule = optax.adamw(learning_rate, b1, b2, eps, weight_decay=weight_decay, mask=mask)
    momentum, variance = _name("momentum_dtype", momentum_dtype), _name("variance_dtype", variance_dtype)
    compensation = _name("compensation_buffer_dtype", compensation_buffer_dtype)
    if compensation != "bfloat16" and not use_kahan_summation:
        raise ValueError("compensation_buffer_dtype has no effect without use_kahan_summation=True.")
    if "bits" in options:
        raise TypeError("anyprecision_adamw takes momentum_dtype and variance_dtype in place of bits.")
    if use_kahan_summation and options.get("weight_rounding", "kahan") != "kahan":
        raise ValueError("use_kahan_summation=True is a weight_rounding of its own. Give only one of them.")
    bits: Bits = 32 if momentum == variance == "float32" else {"mu": _WIDTHS[momentum], "nu": _WIDTHS[variance]}
    config = dataclasses.replace(Config.of(options), bits=bits)
    if use_kahan_summation:
        rounding = Rounding("kahan", config.offload, jnp.dtype(compensation), (*HALVES, np.dtype(np.float32)))
    else:
        rounding = Rounding.of(config.weight_rounding, config.offload, complete=True)
    return Quantizer(rule, config, rounding).transformation()


def _name(argument: str, dtype: DTypeLike) -> str:
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in _WIDTHS:
        raise ValueError(f"{argument} must be float32, bfloat16 or float16, not {name}.")
    return name
