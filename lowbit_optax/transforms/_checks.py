"""Refuses gradients and states that do not belong with an optimizer, by name and before anything is written."""

from collections.abc import Mapping

import numpy as np

from .. import trees
from ..formats import EXACT
from ..formats.catalog import signed_formats
from ..roles import Role
from ..trees import PyTree
from ._options import Request
from ._state import SHARED, Moment, Storage
from ._survey import like_gradients


def check_transformation(tx: object, usage: str) -> None:
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(
            f"{usage}, where tx is an Optax transformation such as optax.adam(1e-3), not a {type(tx).__name__}."
        )


def check_gradients(moments: Mapping[str, list[Moment]], grads: PyTree, params: PyTree, in_shard_map: bool) -> None:
    gradients = trees.by_name(grads)
    weights = {} if params is None else trees.by_name(like_gradients(params))
    for path, group in moments.items():
        if path not in gradients and path != SHARED:
            raise ValueError(f"There is no gradient for {path!r}. The gradients must be a tree like the parameters.")
        if not (shape := next((moment.storage.shape for moment in group if not moment.storage.at), None)):
            continue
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


def check_roles(group: list[Moment], roles: Mapping[str, Role]) -> None:
    """The formats were chosen from a stand-in for the update. A real one may take other arguments, and other paths."""
    places = {moment.name: moment.place for moment in group}
    for moment in sorted(group, key=lambda moment: moment.storage.over):  # A partner's fault is the first cause.
        storage = moment.storage
        if storage.format != EXACT.name and (fault := _contradiction(storage, roles[moment.place], places)):
            raise ValueError(
                f"{moment.field} of {moment.path!r} is stored as {storage.format}, but in this update {fault}. "
                "If the state was made by another optimizer or an earlier version, convert it with "
                f"lowbit.import_state(tx, state, params). Otherwise keep it exact with bits={{{moment.field!r}: 32}}."
            )


def _contradiction(storage: Storage, role: Role, places: Mapping[str, str]) -> str:
    if role.signed and storage.format not in signed_formats():
        return "it may become negative"
    if role.exact == "weights":
        return "it holds the weights"
    if role.exact == "difference":
        return "it is part of a difference under a root"
    if role.signed and not role.forgets:
        return "it is no average, so its rounding errors would pile up"
    if storage.feeds_back and not role.linear:
        return "the result is not linear in it, so what rounding takes cannot be made up for"
    if storage.over and places[storage.over] not in role.bounds:
        return f"it can outgrow the root of {storage.over!r}, by which it is divided"
    if role.signed and storage.format not in signed_formats(role.decay or 0):
        return f"its decay is {role.decay:.4g}, which is too slow for that format"
    return ""
