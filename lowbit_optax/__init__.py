"""Optimizer state in 8, 4 or fewer bits, as ordinary Optax gradient transformations."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from .backward import step_in_backward
from .reports import Advice, Summary, advise, summary
from .transforms import (
    Options,
    QuantizedState,
    RoundWeightsState,
    accumulate,
    adagrad,
    adam,
    adamw,
    ademamix,
    amsgrad,
    anyprecision_adamw,
    by_path,
    dequantize,
    import_state,
    lamb,
    lars,
    lion,
    muon,
    quantize,
    rmsprop,
    round_weights,
    scale_by_adam,
    scale_by_ademamix,
    scale_by_amsgrad,
    scale_by_lion,
    scale_by_rms,
    sgd,
    state_shardings,
    step,
    trace,
)

__all__ = [
    "Advice",
    "Options",
    "QuantizedState",
    "RoundWeightsState",
    "Summary",
    "accumulate",
    "adagrad",
    "adam",
    "adamw",
    "ademamix",
    "advise",
    "amsgrad",
    "anyprecision_adamw",
    "by_path",
    "dequantize",
    "import_state",
    "lamb",
    "lars",
    "lion",
    "muon",
    "quantize",
    "rmsprop",
    "round_weights",
    "scale_by_adam",
    "scale_by_ademamix",
    "scale_by_amsgrad",
    "scale_by_lion",
    "scale_by_rms",
    "sgd",
    "state_shardings",
    "step",
    "step_in_backward",
    "summary",
    "trace",
]


if TYPE_CHECKING:  # A checker that saw `__getattr__` would accept any name.
    from . import flax as flax
    from . import nnx as nnx
    from . import torch as torch
else:

    def __getattr__(name: str) -> ModuleType:
        # These import Flax or torch, so they load on first use.
        if name in ("flax", "nnx", "torch"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
