"""`quantize`, and the optimizers and tools built on it."""

from ._accumulate import accumulate, accumulator_of
from ._checks import check_transformation
from ._convert import dequantize, import_state
from ._moments import decode, encode
from ._options import (
    STABLE_EMBEDDING,
    WIDTHS,
    Bits,
    Config,
    Label,
    Options,
    Request,
    RoundingOptions,
    WeightRounding,
    Width,
    by_path,
)
from ._quantize import quantize
from ._rounding import RoundWeightsState, residual_unit, round_weights
from ._shardings import state_shardings
from ._state import Moment, QuantizedState, Storage, batch_shape, holds_quantized, is_quantized, read_moments
from ._step import step
from ._survey import followers
from .optimizers import (
    adagrad,
    adam,
    adamw,
    ademamix,
    amsgrad,
    anyprecision_adamw,
    lamb,
    lars,
    lion,
    muon,
    rmsprop,
    scale_by_adam,
    scale_by_ademamix,
    scale_by_amsgrad,
    scale_by_lion,
    scale_by_rms,
    sgd,
    trace,
)

__all__ = [
    "STABLE_EMBEDDING",
    "WIDTHS",
    "Bits",
    "Config",
    "Label",
    "Moment",
    "Options",
    "QuantizedState",
    "Request",
    "RoundWeightsState",
    "RoundingOptions",
    "Storage",
    "WeightRounding",
    "Width",
    "accumulate",
    "accumulator_of",
    "adagrad",
    "adam",
    "adamw",
    "ademamix",
    "amsgrad",
    "anyprecision_adamw",
    "batch_shape",
    "by_path",
    "check_transformation",
    "decode",
    "dequantize",
    "encode",
    "followers",
    "holds_quantized",
    "import_state",
    "is_quantized",
    "lamb",
    "lars",
    "lion",
    "muon",
    "quantize",
    "read_moments",
    "residual_unit",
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
    "trace",
]
