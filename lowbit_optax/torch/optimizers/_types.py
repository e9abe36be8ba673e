"""The types of the classes' arguments."""

from typing import Literal, TypeAlias, TypedDict

import torch

from ...transforms import Options, RoundingOptions

Number: TypeAlias = float | torch.Tensor


class _Switches(TypedDict, total=False):
    """torch's choices of how to run a step. Every step here is fused, and runs outside torch's graphs."""

    foreach: bool | None
    fused: bool | None
    capturable: Literal[False]
    differentiable: Literal[False]


class TorchOptions(Options, _Switches, total=False):
    """What every class takes beside its hyperparameters."""


class AnyPrecisionOptions(RoundingOptions, _Switches, total=False):
    """The same without `bits`."""
