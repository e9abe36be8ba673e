"""What the options ask for each parameter."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from ...dispatch import Implementation
from ...transforms import STABLE_EMBEDDING, Config, Label, WeightRounding, Width
from .._tensors import FLOATS

OPTIONS = tuple(field.name for field in dataclasses.fields(Config))
_RENAMED = {
    "optim_bits": "bits",
    "min_8bit_size": "min_size",
    "is_paged": "offload",
    "bf16_stochastic_round": "weight_rounding",
    "qconfig": "bits",
    "factor_second_moment": "bits='factored'",
}


class Setting(NamedTuple):
    """The options for one parameter. `bits` is a width, or pairs of a moment and its width."""

    bits: Width | tuple[tuple[str, Width], ...]
    exact: bool
    block_size: int
    weight_rounding: WeightRounding | None
    implementation: Implementation | None

    @property
    def label(self) -> Label:
        return dict(self.bits) if isinstance(self.bits, tuple) else self.bits


class Entry(NamedTuple):
    """One parameter of an optimizer.

    Attributes:
        name: Its name, or its position if it was given none.
        position: Its place among all the optimizer's parameters.
        reason: Why its state is float32 whatever `bits` says, or "".
    """

    name: str
    position: int
    setting: Setting
    offload: bool
    reason: str


def check_names(given: Mapping[str, Any], *, strict: bool) -> None:
    """Refuses the peers' options, and if `strict` everything else that is not one of ours."""
    for name in given:
        if name in _RENAMED:
            raise TypeError(f"There is no option {name}. Use {_RENAMED[name]}.")
        if strict and name not in OPTIONS:
            raise TypeError(f"Unexpected argument {name!r}. The options are {', '.join(OPTIONS)}.")


def named(groups: Sequence[dict[str, Any]]) -> Iterator[dict[str, torch.Tensor]]:
    """Each group's parameters by name. A name that was given twice, or not at all, is made of the position."""
    position, seen = 0, set()
    for group in groups:
        params = {}
        for name, param in zip(group.get("param_names") or [""] * len(group["params"]), group["params"], strict=True):
            name = f"{name}#{position}" if not name or name in seen else name
            seen.add(name)
            params[name], position = param, position + 1
        yield params


def resolve(
    groups: Sequence[dict[str, Any]], options: Mapping[str, Any], stable: set[torch.Tensor]
) -> dict[torch.Tensor, Entry]:
    """The entry of each parameter. A group's own options win over the optimizer's."""
    by_group = list(named(groups))
    everything = {name: param for params in by_group for name, param in params.items()}
    positions = {name: position for position, name in enumerate(everything)}
    has_names = all("param_names" in group for group in groups)
    shared_labels = _labels(options.get("bits", Config.bits), everything, has_names)
    shared_exact = _exact(options.get("full_precision"), everything, has_names)
    entries: dict[torch.Tensor, Entry] = {}
    for group, params in zip(groups, by_group):
        chosen = Config(**{**options, **{name: group[name] for name in OPTIONS if name in group}})
        labels = _labels(group["bits"], params, has_names) if "bits" in group else shared_labels
        exact = _exact(group["full_precision"], params, has_names) if "full_precision" in group else shared_exact
        for name, param in params.items():
            if param.dtype not in FLOATS and param.requires_grad:
                raise TypeError(f"The parameter {name!r} is {param.dtype}. It must be float32, bfloat16 or float16.")
            reason = _overruled_by(param.numel(), chosen.min_size, param in exact, param in stable)
            bits = tuple(sorted(labels[name].items())) if isinstance(labels[name], Mapping) else labels[name]
            setting = Setting(bits, bool(reason), chosen.block_size, chosen.weight_rounding, chosen.implementation)
            entries.setdefault(param, Entry(name, positions[name], setting, chosen.offload, reason))
    return entries


@functools.lru_cache(maxsize=4096)
def _overruled_by(size: int, min_size: int, is_exact: bool, is_stable: bool) -> str:
    """Why the core would keep such a parameter's state in 32 bits, or ""."""
    path = STABLE_EMBEDDING if is_stable else "weight"
    config = Config(full_precision=is_exact, min_size=min_size)
    return config.requests({path: jax.ShapeDtypeStruct((size,), np.float32)}, {path: size})[path].overruled_by


def _labels(bits: Any, params: dict[str, torch.Tensor], has_names: bool) -> dict[str, Any]:
    if not callable(bits):
        return dict.fromkeys(params, bits)
    return {name: request.label for name, request in _requests(params, has_names, bits=bits).items()}


def _exact(rule: Any, params: dict[str, torch.Tensor], has_names: bool) -> set[torch.Tensor]:
    """The parameters that `full_precision` picks."""
    if rule is None or isinstance(rule, bool):
        return set(params.values() if rule else ())
    items = list(rule) if isinstance(rule, list | tuple | set | frozenset) else [rule]
    tensors, ours = set(), set(params.values())
    for item in items:
        if isinstance(item, torch.Tensor | torch.nn.Module):
            found = ours.intersection([item] if isinstance(item, torch.Tensor) else item.parameters())
            if not found:
                what = f"tensor of shape {tuple(item.shape)}" if isinstance(item, torch.Tensor) else type(item).__name__
                raise ValueError(f"full_precision has a {what} that is not among the optimizer's parameters.")
            tensors |= found
        else:
            requests = _requests(params, has_names, full_precision=item)
            tensors |= {params[name] for name, request in requests.items() if request.overruled_by == "full_precision"}
    return tensors


def _requests(params: dict[str, torch.Tensor], has_names: bool, **rule: Any) -> dict[str, Any]:
    if not has_names:
        raise ValueError(f"Rules by name in {next(iter(rule))} need names: pass model.named_parameters().")
    tree = {name: jax.ShapeDtypeStruct(tuple(param.shape), np.float32) for name, param in params.items()}
    return Config(**rule).requests(tree, {name: param.numel() for name, param in params.items()})
