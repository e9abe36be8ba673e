"""The types of hyperparameters. Optax ships none that a type checker can read."""

from collections.abc import Callable
from typing import TypeAlias

import jax
from jax.typing import ArrayLike

from ...trees import PyTree

ScalarOrSchedule: TypeAlias = ArrayLike | Callable[[jax.Array], ArrayLike]
Mask: TypeAlias = PyTree | Callable[[PyTree], PyTree]
