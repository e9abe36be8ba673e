"""Reads and checks the classes' arguments, which a configuration file or a command line may give as strings."""

import ast
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..state import OPTIONS

# torch's choices of how to run a step. Every step here is fused.
HINTS = ("foreach", "fused")
MODES = ("capturable", "differentiable")
_RENAMED = {
    "optim_bits": "bits",
    "min_8bit_size": "min_size",
    "is_paged": "offload",
    "bf16_stochastic_round": "weight_rounding",
    "qconfig": "bits",
    "factor_second_moment": "bits='factored'",
    "master_weight_bits": "weight_rounding",
}
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_ROUNDING = 1e-12  # A scheduler that ends at zero may miss it by this much.


def parsed(name: str, value: Any) -> Any:
    """The argument with each string in it read as the value that it spells, and with plain containers."""
    if name == "full_precision":
        return _patterns(value)
    if isinstance(value, str) and name.endswith("_dtype"):
        return getattr(torch, value.removeprefix("torch."), value)
    if isinstance(value, str):
        literal = _literal(value)
        return literal if isinstance(literal, str) else parsed(name, literal)
    if isinstance(value, Mapping):
        return {key: parsed(name, item) for key, item in value.items()}
    if isinstance(value, Sequence):
        items = [parsed(name, item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value


def check_options(given: Mapping[str, object], *, strict: bool) -> None:
    """Refuses the peers' options and torch's modes, and if `strict` everything else that is not one of ours."""
    for name, value in given.items():
        if name in _RENAMED:
            raise TypeError(f"There is no option {name}. Use {_RENAMED[name]}.")
        if name in MODES and value:
            raise ValueError(f"{name}=True is not supported: the step runs outside torch's graphs.")
        if strict and name not in OPTIONS + HINTS + MODES:
            raise TypeError(f"Unexpected argument {name!r}. The options are {', '.join(OPTIONS)}.")


def number(name: str, value: Any) -> float:
    """The messages here begin as torch's do."""
    try:
        if -_ROUNDING < (result := float(value)) < math.inf:
            return result
    except (TypeError, ValueError, RuntimeError):
        if isinstance(value, torch.Tensor):
            raise ValueError(f"Tensor {name} must be 1-element, not of shape {tuple(value.shape)}.") from None
    raise ValueError(f"Invalid {name} value: {value!r}. {name} must be a finite number that is not negative.")


def betas(value: Any, count: int) -> tuple[float, ...]:
    rule = f"betas must be {count} numbers from 0 up to but not including 1"
    try:
        values = tuple(map(float, value))
    except (TypeError, ValueError, RuntimeError):
        values = ()
    if len(values) != count:
        raise ValueError(f"{rule}, not {value!r}.")
    for index, beta in enumerate(values):
        if not 0 <= beta < 1:
            raise ValueError(f"Invalid beta parameter at index {index}: {beta}. {rule}.")
    return values


def _literal(text: str) -> Any:
    """Python's or YAML's spelling of a value, where words need no quotes. Any other text stays as it is."""

    def value(node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            return _WORDS.get(node.id.lower(), node.id)
        if isinstance(node, ast.Tuple | ast.List):
            return tuple(map(value, node.elts))
        if isinstance(node, ast.Dict):
            return {value(key): value(item) for key, item in zip(node.keys, node.values) if key}
        return ast.literal_eval(node)

    try:
        return value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError):
        return text


def _patterns(value: Any) -> Any:
    """A pattern is a string already, and may look like a number. Several may be given in one, with commas between."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, Sequence) and not isinstance(value, tuple) else value
    if value.lower() in _WORDS:
        return _WORDS[value.lower()]
    listed = re.fullmatch(r"[\[(]((?:.*[,'\"*.].*)?)[\])]", value)
    if not listed and "," not in value:
        return value
    items = (item.strip().strip("'\"") for item in (listed[1] if listed else value).split(","))
    return list(filter(None, items))
