"""Applies `bits` and `full_precision` to parameters, by name or by identity.

A rule may name a weight that the optimizer was not given: one that is frozen, tied, or another process's. Only the
model can tell that from a misspelling, so a rule that fails among the optimizer's parameters is tried on the model's.
"""

import collections
import gc
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import torch

from ...transforms import Bits, Config, Label, Request
from .._tensors import shape_so_far

ByName = dict[str, torch.Tensor]
_NO_NAME = "\0"  # gets the label of a parameter that no pattern matches


def labels(bits: Bits, params: ByName, has_names: bool) -> dict[torch.Tensor, Label]:
    if not callable(bits):
        return dict.fromkeys(params.values(), bits)
    names, requests = _requests(params, has_names, bits=bits)
    found = collections.defaultdict(list)
    for name, param in names.items():
        found[param].append(requests[name].label)
    if all(label == group[0] for group in found.values() for label in group):
        return {param: group[0] for param, group in found.items()}
    # Of a tied weight's names, the one that a pattern picks decides.
    default = _apply({"bits": bits}, names | {_NO_NAME: torch.empty(0)})[_NO_NAME].label
    return {param: next((x for x in group if x != default), default) for param, group in found.items()}


def exact(rule: Any, params: ByName, has_names: bool) -> set[torch.Tensor]:
    """The tensors that `full_precision` picks."""
    if rule is None or isinstance(rule, bool):
        return set(params.values() if rule else ())
    picked: set[torch.Tensor] = set()
    for item in _items(rule):
        if isinstance(item, torch.Tensor | torch.nn.Module):
            picked |= _tensors(item)
        else:
            names, requests = _requests(params, has_names, full_precision=item)
            picked |= {names[name] for name in names if requests[name].overruled_by == "full_precision"}
    return picked


def check_objects(rule: Any, params: ByName) -> None:
    """Raises if `full_precision` lists a tensor or a module that is in no model with any of `params`."""
    ours = set(params.values())
    for item in _items(rule):
        if not isinstance(item, torch.Tensor | torch.nn.Module) or not ours or ours & _tensors(item):
            continue
        if not any(ours & held and _tensors(item) & held for held in (set(x.values()) for x in _models())):
            what = f"tensor of shape {tuple(item.shape)}" if isinstance(item, torch.Tensor) else type(item).__name__
            raise ValueError(f"full_precision has a {what} that is not among the model's parameters.")


def _items(rule: Any) -> Iterable[Any]:
    return rule if isinstance(rule, list | tuple | set | frozenset) else [rule]


def _tensors(item: torch.Tensor | torch.nn.Module) -> set[torch.Tensor]:
    return {item} if isinstance(item, torch.Tensor) else set(item.parameters())


def _requests(params: ByName, has_names: bool, **rule: Any) -> tuple[ByName, dict[str, Request]]:
    """The first names that the rule fits, and what it asks for each."""
    errors = []
    for names in _namings(params, has_names):
        try:
            return names, _apply(rule, names)
        except ValueError as error:
            errors.append(error)
    if not errors:
        raise ValueError(f"Rules by name in {next(iter(rule))} need names: pass model.named_parameters().")
    raise errors[0]


def _apply(rule: dict[str, Any], names: ByName) -> dict[str, Request]:
    tree = {name: jax.ShapeDtypeStruct(shape_so_far(param), np.float32) for name, param in names.items()}
    return Config(**rule).requests(tree, {name: array.size for name, array in tree.items()})


def _namings(params: ByName, has_names: bool) -> Iterator[ByName]:
    """The optimizer's own names, then those of each model that they can have come from."""
    if has_names:
        yield params
    for model in _models():
        if has_names and (not params or any(model.get(name) is param for name, param in params.items())):
            yield model | params
        elif not has_names and set(params.values()) <= set(model.values()):
            yield model


def _models() -> list[ByName]:
    """The parameters of each module that exists, the outermost first. A parameter does not know its module."""
    modules = [x for x in gc.get_objects() if issubclass(type(x), torch.nn.Module) and "_modules" in vars(x)]
    models = [dict(module.named_parameters(remove_duplicate=False)) for module in modules]
    return sorted(filter(None, models), key=lambda model: -sum(map(len, model)))
