"""The optimizer classes."""

from ._arguments import parsed
from ._base import Base
from ._embedding import StableEmbedding
from ._named import Named
from ._namesakes import SGD, Adagrad, Adam, AdamW, Muon, RMSprop
from ._others import LAMB, LARS, AdEMAMix, AnyPrecisionAdamW, Lion
from ._types import Number, TorchOptions
from ._wrapper import Optimizer

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "AdEMAMix",
    "Adagrad",
    "Adam",
    "AdamW",
    "AnyPrecisionAdamW",
    "Base",
    "Lion",
    "Muon",
    "Named",
    "Number",
    "Optimizer",
    "RMSprop",
    "StableEmbedding",
    "TorchOptions",
    "parsed",
]
