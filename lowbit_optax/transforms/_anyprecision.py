"""AnyPrecision AdamW: AdamW with a type for each part of its state."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from ._named import with_options
from ._options import Config
from ._quantize import wrap
from ._rounding import HALVES, Rounding

# A squared gradient underflows plain float16, so float16 state gets the 16-bit formats that have block scales.
_WIDTHS = {"float32": 32, "bfloat16": "bfloat16", "float16": 16}


def _anyprecision_adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    mask: Any = None,
    *,
    momentum_dtype: Any = "float32",
    variance_dtype: Any = "bfloat16",
    use_kahan_summation: bool = False,
    compensation_buffer_dtype: Any = "bfloat16",
    **options: Any,
) -> optax.GradientTransformationExtraArgs:
    """AdamW with a type for each part of its state. It also takes the options of `quantize`, but for `bits`.

    16-bit moments are dithered, so a bfloat16 variance decays. Weight decay is part of the update, and so goes through
    the compensation.

    Args:
        learning_rate: As in `optax.adamw`, and so are `b1`, `b2`, `eps`, `weight_decay` and `mask`.
        momentum_dtype: float32, bfloat16 or float16.
        variance_dtype: Likewise.
        use_kahan_summation: Whether to carry what rounding takes from each weight into the next step.
        compensation_buffer_dtype: The type that it is carried in.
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
    bits: Any = 32 if momentum == variance == "float32" else {"mu": _WIDTHS[momentum], "nu": _WIDTHS[variance]}
    chosen = Config(bits=bits, **options)
    if use_kahan_summation:
        rounding = Rounding("kahan", chosen.offload, jnp.dtype(compensation), (*HALVES, np.dtype(np.float32)))
    else:
        rounding = Rounding.of(chosen.weight_rounding, chosen.offload, complete=True)
    return wrap(rule, chosen, rounding)


def _name(argument: str, dtype: Any) -> str:
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in _WIDTHS:
        raise ValueError(f"{argument} must be float32, bfloat16 or float16, not {name}.")
    return name


anyprecision_adamw = with_options(
    _anyprecision_adamw, lambda arguments, options, _: _anyprecision_adamw(**arguments, **options), complete=True
)
