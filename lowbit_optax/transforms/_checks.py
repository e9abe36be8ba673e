"""Refuses gradients and states that do not belong with an optimizer, by name and before anything is written."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _trees
from ._options import Request
from ._plan import like_gradients
from ._state import Moment


def check_gradients(moments: Mapping[str, list[Moment]], grads: Any, params: Any, in_shard_map: bool) -> None:
    gradients = _trees.by_name(grads)
    weights = {} if params is None else _trees.by_name(like_gradients(params))
    for path, group in moments.items():
        if path not in gradients:
            raise ValueError(f"There is no gradient for {path!r}. The gradients must be a tree like the parameters.")
        shape = group[0].storage.shape
        # Differentially private optimizers take one gradient per example, along a leading axis.
        found = {
            "gradient": np.shape(gradients[path])[-len(shape) :],
            "parameter": np.shape(weights.get(path, gradients[path])),
        }
        for what, actual in found.items():
            if actual[-len(shape) :] != shape and not in_shard_map:
                raise ValueError(f"The {what} at {path!r} has shape {actual}, but the state was made for {shape}.")
    for path in gradients if moments and params is not None else ():
        if path not in weights:
            raise ValueError(f"There is a gradient for {path!r}, which is not among the parameters.")


def check_storage(moments: Mapping[str, list[Moment]], requests: Mapping[str, Request], block_size: int) -> None:
    for path, group in moments.items():
        for moment in group:
            storage, width = moment.storage, requests[path].width(moment.field)
            if storage.bits != str(width):
                difference = f"bits={storage.bits}, but this optimizer has bits={width}"
            elif storage.block not in (0, block_size):
                difference = f"block_size={storage.block}, but this optimizer has block_size={block_size}"
            else:
                continue
            reason = requests[path].overruled_by or storage.why
            raise ValueError(
                f"The state's {moment.field} of {path!r} was made with {difference}{f' ({reason})' if reason else ''}. "
                "To convert it, use lowbit.import_state(tx, state, params)."
            )
