"""Other libraries' files."""

from ._files import load, plain
from ._flashoptim import UNRECORDED, flashoptim_hyperparameters, is_flashoptim
from ._read import COMPENSATION, has_codes, is_read, other_rule, read

__all__ = [
    "COMPENSATION",
    "UNRECORDED",
    "flashoptim_hyperparameters",
    "has_codes",
    "is_flashoptim",
    "is_read",
    "load",
    "other_rule",
    "plain",
    "read",
]
