"""An update and `apply_updates` as one fused function."""

from collections.abc import Callable
from typing import Any

import optax

from .. import fusion
from ..trees import PyTree
from ._round_last import has_weights_to_round, update_and_round


@fusion.fuse
def update_and_apply(
    params: PyTree, state: PyTree, grads: PyTree, extra: dict[str, Any], update: Callable[..., tuple[PyTree, PyTree]]
) -> tuple[PyTree, PyTree]:
    if has_weights_to_round(params, state):
        return update_and_round(lambda state: update(grads, state, params, **extra), grads, state, params)
    updates, state = update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state
