"""Names for what trees are made of."""

from typing import Any, TypeAlias

import jax
import numpy as np

# Any registered class can be a node, so no type checker can say more. Optax's `ArrayTree` would refuse a module.
PyTree: TypeAlias = Any
KeyPath: TypeAlias = tuple[Any, ...]
Array: TypeAlias = jax.Array | np.ndarray
Shaped: TypeAlias = Array | jax.ShapeDtypeStruct
