"""The optimizers that have names here. Each is Optax's own, under `quantize`.

`bits` takes the place of Optax's `mu_dtype`. What follows that goes by keyword, so that a copied call cannot shift.
"""

from ._adam import adam, adamw, amsgrad, lamb, scale_by_adam, scale_by_amsgrad
from ._ademamix import ademamix, scale_by_ademamix
from ._anyprecision import anyprecision_adamw
from ._momentum import lars, lion, scale_by_lion, sgd, trace
from ._muon import muon
from ._squares import adagrad, rmsprop, scale_by_rms

__all__ = [
    "adagrad",
    "adam",
    "adamw",
    "ademamix",
    "amsgrad",
    "anyprecision_adamw",
    "lamb",
    "lars",
    "lion",
    "muon",
    "rmsprop",
    "scale_by_adam",
    "scale_by_ademamix",
    "scale_by_amsgrad",
    "scale_by_lion",
    "scale_by_rms",
    "sgd",
    "trace",
]
