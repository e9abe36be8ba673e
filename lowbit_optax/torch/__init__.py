"""`torch.optim.Optimizer` classes with their state in few bits. They run the same kernels as the Optax ones."""

import os

from ._carry import state_to_jax
from ._trainer import for_trainer
from .optimizers import (
    LAMB,
    LARS,
    SGD,
    Adagrad,
    Adam,
    AdamW,
    AdEMAMix,
    AnyPrecisionAdamW,
    Lion,
    Muon,
    Optimizer,
    RMSprop,
    StableEmbedding,
)
from .peers import load

# JAX reads this when it first meets a GPU. By default it would take three quarters of the memory from torch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "AdEMAMix",
    "Adagrad",
    "Adam",
    "AdamW",
    "AnyPrecisionAdamW",
    "Lion",
    "Muon",
    "Optimizer",
    "RMSprop",
    "StableEmbedding",
    "for_trainer",
    "load",
    "state_to_jax",
]
