"""Converts a saved state of `Optimizer` that has other formats, by other options or by an earlier version's choice."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from ...transforms import Storage, import_state, is_quantized, read_moments
from .._tensors import Spec, to_jax, to_torch, whole
from ..launch import on_host
from ._flat import FlatState
from ._keys import moment_keys
from ._packed import Packed

# Where the QuantizedState is, the moment, its storage, and which of several arrays this is.
_SCALES = re.compile(r"(.*?)scales/(.+?)/(v1 format=(?:.* over=.*|[^/]*))(?:/(\d+))?")


def formats(keys: Iterable[str]) -> set[str]:
    return set(filter(_SCALES.fullmatch, keys))


def has_options_of(flat: FlatState, name: str, state: Mapping[str, Any]) -> bool:
    """Whether each moment of the parameter `name` was saved with the width and the blocks that are asked for now."""
    positions = flat.positions
    parts = filter(is_quantized, jax.tree.leaves(positions, is_leaf=is_quantized))
    asked = [(m.name, m.storage) for part in parts for m in read_moments(part).get(name, ())]
    saved = [(match[2], Storage.parse(match[3], name)) for match in filter(None, map(_SCALES.fullmatch, state))]
    return all(
        any((moment, old.bits) == (other, new.bits) and new.block in (0, old.block) for other, new in asked)
        for moment, old in saved
    )


def decoded(state: Mapping[str, Any]) -> dict[str, Any]:
    """One parameter's state, with float32 moments in place of codes and scales."""
    plain = {key: x for key, x in state.items() if not _SCALES.fullmatch(key)}
    parts: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for match in filter(None, map(_SCALES.fullmatch, state)):
        prefix, moment, storage = f"{match[1]}inner/", match[2], Storage.parse(match[3], match[2])
        key = next(moment_keys(moment, storage))
        parts[prefix] |= {key: plain.get(prefix + moment), f"{key} scales{match[4] or 0}": state[match[0]]}
        if (partner := plain.get(prefix + storage.over)) is not None and partner.is_floating_point():
            parts[prefix][storage.over] = partner.float()
    for prefix, part in parts.items():
        packed = Packed.of(part).map(whole)
        plain |= {prefix + moment: packed.read(moment, ...) for moment in packed.storages}
    return plain


@on_host()
def encoded(flat: FlatState, tensors: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
    """The flat state, from one with float32 moments and None for each scale."""

    def array(tensor: torch.Tensor | None, spec: Spec) -> jax.Array | None:
        return (
            None if tensor is None else to_jax(whole(tensor).cpu(), None if tensor.is_floating_point() else spec.in_jax)
        )

    state = flat.structure.unflatten(map(array, tensors, flat.specs))
    state = jax.tree.map(lambda x: x._replace(scales={}) if is_quantized(x) else x, state, is_leaf=is_quantized)
    weights = {name: jnp.zeros(spec.shape, spec.in_jax) for name, spec in flat.weights.items()}
    return list(map(to_torch, jax.tree.leaves(import_state(flat.tx, state, weights))))
