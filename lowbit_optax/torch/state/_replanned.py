"""Converts a saved state of `Optimizer` for which an earlier version chose other formats under the same options."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from ...transforms import Storage, import_state, is_quantized, read_moments
from .._tensors import to_jax, to_torch, whole
from ..launch import on_host
from . import _saved
from ._flat import FlatState

# Where the QuantizedState is, the moment, its storage, and which of several arrays this is.
_SCALES = re.compile(r"(.*?)scales/(.+?)/(v1 format=(?:.* over=.*|[^/]*))(?:/(\d+))?")


def formats(keys: Iterable[str]) -> set[str]:
    return set(filter(_SCALES.fullmatch, keys))


def has_options_of(plan: FlatState, name: str, state: Mapping[str, Any]) -> bool:
    """Whether each moment of the parameter `name` was saved with the width and the blocks that are asked for now."""
    positions = plan.structure.unflatten(range(len(plan.specs)))
    parts = filter(is_quantized, jax.tree.leaves(positions, is_leaf=is_quantized))
    asked = [(m.name, m.storage) for part in parts for m in read_moments(part).get(name, ())]
    saved = [(match[2], Storage.parse(match[3], name)) for match in filter(None, map(_SCALES.fullmatch, state))]
    return all(
        any((moment, old.bits) == (other, new.bits) and new.block in (0, old.block) for other, new in asked)
        for moment, old in saved
    )


def decoded(state: Mapping[str, Any], param: torch.Tensor) -> dict[str, Any]:
    """One parameter's state, with float32 moments in place of codes and scales."""
    plain = {key: x for key, x in state.items() if not _SCALES.fullmatch(key)}
    parts: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for match in filter(None, map(_SCALES.fullmatch, state)):
        prefix, moment, storage = f"{match[1]}inner/", match[2], Storage.parse(match[3], match[2])
        key = next(_saved.moment_keys(moment, storage))
        parts[prefix] |= {key: plain.get(prefix + moment), f"{key} scales{match[4] or 0}": state[match[0]]}
        if (partner := plain.get(prefix + storage.over)) is not None and partner.is_floating_point():
            parts[prefix][storage.over] = partner.float()
    for prefix, part in parts.items():
        plain |= {prefix + moment: x for moment, x in _saved.read(part, param).items()}
    return plain


@on_host()
def encoded(plan: FlatState, tensors: Sequence[Any]) -> list[torch.Tensor]:
    """The plan's state, from one with float32 moments and None for each scale."""

    def array(tensor: Any, spec: Any) -> Any:
        return (
            None if tensor is None else to_jax(whole(tensor).cpu(), None if tensor.is_floating_point() else spec.in_jax)
        )

    state = plan.structure.unflatten(map(array, tensors, plan.specs))
    state = jax.tree.map(lambda x: x._replace(scales={}) if is_quantized(x) else x, state, is_leaf=is_quantized)
    weights = {name: jnp.zeros(spec.shape, spec.in_jax) for name, spec in plan.weights.items()}
    return list(map(to_torch, jax.tree.leaves(import_state(plan.tx, state, weights))))
