"""Carries a torch optimizer's state into JAX."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from .. import trees
from ..transforms import dequantize, followers, import_state
from ..trees import PyTree
from . import peers
from ._tensors import to_jax, whole
from .state import STEP, Group, State, naming, saved_parts

# The fields of Optax's states that each of torch's names may mean.
_FIELDS = {
    "exp_avg": ("mu", "m1"),
    "exp_avg_slow": ("m2",),
    "exp_avg_sq": ("nu",),
    "max_exp_avg_sq": ("nu_max",),
    "momentum_buffer": ("trace", "mu"),
    "square_avg": ("nu",),
    "grad_avg": ("mu",),
    "sum": ("sum_of_squares",),
    "trace": ("trace",),
}


def state_to_jax(
    state_dict: Mapping[str, Any],
    named_parameters: Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor],
    tx: optax.GradientTransformation,
    convert: Callable[[dict[str, jax.Array]], PyTree] = dict,
) -> PyTree:
    """The state for `tx` that carries on from a torch optimizer's.

    Args:
        state_dict: Any that `load_state_dict` takes.
        named_parameters: The weights. Unless the state dict names them, they must be the optimizer's, in its order.
        tx: The same optimizer in Optax, quantized or not.
        convert: From a dict of arrays by torch's names to the JAX model's parameters. It is applied to each moment
            too, so it may rename, transpose, reshape, split and stack, but not compute.

    Returns:
        A state for `tx`. Optax has one count for all parameters, and gets the greatest.

    Example:
        >>> import lowbit_optax, lowbit_optax.torch, torch
        >>> model = torch.nn.Linear(128, 64)
        >>> saved = torch.optim.AdamW(model.parameters()).state_dict()
        >>> state = lowbit_optax.torch.state_to_jax(saved, model.named_parameters(), lowbit_optax.adamw(1e-3))
    """
    weights = dict(named_parameters)
    params = convert({name: _copied(whole(weight)) for name, weight in weights.items()})
    blank = dequantize(tx.init(params))
    arrays, places = trees.by_name(blank), _places(blank, params)
    fields = {field for field, _ in places.values()}
    lone = [name for name, meanings in _FIELDS.items() if fields == {meanings[0]}][:1]

    values: dict[str, dict[str, torch.Tensor]] = {}
    step = 0
    for name, state, group in _states(state_dict, weights):
        with naming(name):
            found = peers.read(state, weights[name], lone)
        steps = found.counts.get(STEP, 1)
        values[name] = _as_in_optax({moment: read(...) for moment, read in found.moments.items()}, steps, group)
        step = max(step, steps)
    moments = {moment for found in values.values() for moment in found}
    chosen = {moment: next(filter(fields.__contains__, _FIELDS.get(moment, ())), None) for moment in moments}
    if values and set(chosen.values()) != fields:
        raise ValueError(f"The state dict has {sorted(moments)}, but tx keeps {sorted(fields)}.")
    for moment, field in chosen.items():
        for name in values:
            if moment not in values[name]:
                raise ValueError(f"The state of {name!r} does not fit. {moment!r} is missing.")
        by_name = {name: _copied(values[name][moment]) for name in values}
        by_name |= {name: jnp.zeros(weights[name].shape, np.float32) for name in weights.keys() - values.keys()}
        by_path = trees.by_name(convert({name: by_name[name] for name in weights}))
        arrays |= {place: by_path[path] for place, (kept, path) in places.items() if kept == field}
    for place in arrays.keys() - places.keys():
        if place.rpartition("/")[2].startswith("count"):
            arrays[place] = jnp.full_like(arrays[place], step)
    return import_state(tx, trees.with_leaves(blank, arrays.values()), params)


def _states(state_dict: Mapping[str, Any], weights: dict[str, torch.Tensor]) -> Iterable[tuple[str, State, Group]]:
    groups, states = saved_parts(state_dict)
    keys = [(key, group) for group in groups for key in group["params"]]
    names = [name for group in groups for name in group.get("param_names") or group["params"]]
    if not all(isinstance(name, str) for name in names):
        if len(keys) != len(weights):
            raise ValueError(f"The state dict has {len(keys)} parameters, and named_parameters has {len(weights)}.")
        names = list(weights)
    for name, (key, group) in zip(names, keys, strict=True):
        if name not in weights:
            raise ValueError(f"The state dict has the parameter {name!r}, which named_parameters lacks.")
        if state := peers.plain({part: x for part, x in states.get(key, {}).items() if peers.is_read(part)}):
            yield name, state, group


def _as_in_optax(moments: dict[str, torch.Tensor], steps: int, group: Group) -> dict[str, torch.Tensor]:
    """Two of Optax's moments are in other units than torch's."""
    if "max_exp_avg_sq" in moments and steps:
        moments["max_exp_avg_sq"] = moments["max_exp_avg_sq"] / (1 - float(group["betas"][1]) ** steps)
    if "square_avg" in moments and "momentum_buffer" in moments:
        moments["momentum_buffer"] = moments["momentum_buffer"] * -float(group["lr"])
    return moments


def _places(state: PyTree, params: PyTree) -> dict[str, tuple[str, str]]:
    """The field and the parameter's path of each array of an Optax state that follows a parameter."""
    # The core passes over arrays of one element and of other types, since it would never quantize them.
    state, params = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *np.shape(x)), np.float32), (state, params))
    return {place: (owner.name.rpartition("/")[2], owner.path) for place, owner in followers(state, params)}


def _copied(tensor: torch.Tensor) -> jax.Array:
    """The tensor on JAX's default device, safe from later writes by torch."""
    return jnp.asarray(np.array(to_jax(tensor.cpu())))
