"""The options that every optimizer takes, and what they ask for each parameter."""

import dataclasses
import difflib
import fnmatch
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, TypeAlias, TypedDict, get_args

import jax
import numpy as np
import optax

from .. import trees
from ..dispatch import Implementation
from ..trees import KeyPath, PyTree
from ._state import SHARED

Width: TypeAlias = Literal[2, 4, 8, 16, 32, "fp8", "bfloat16", "rank1", "factored"]
Label: TypeAlias = Width | Mapping[str, Width]
Bits: TypeAlias = Label | Callable[[PyTree], PyTree]
WeightRounding: TypeAlias = Literal["stochastic", "kahan", "residual8", "nearest"]

WIDTHS: tuple[Width, ...] = get_args(Width)
ROUNDINGS: tuple[WeightRounding, ...] = get_args(WeightRounding)
STABLE_EMBEDDING = "stable_embedding"  # A parameter of this name keeps its state in 32 bits.
_DEFAULT_WIDTH: Width = 8
_REPLACED_BY_BITS = ("mu_dtype", "accumulator_dtype")


class StorageOptions(TypedDict, total=False):
    """The options that do not name a format. `quantize` says what each means."""

    full_precision: str | Collection[str] | PyTree
    min_size: int
    block_size: int
    offload: bool
    implementation: Implementation | None


class StateOptions(StorageOptions, total=False):
    """The options of a building block, which cannot round weights."""

    bits: Bits


class RoundingOptions(StorageOptions, total=False):
    """The options of an optimizer that has its own arguments for the formats."""

    weight_rounding: WeightRounding | None


class Options(StateOptions, RoundingOptions, total=False):
    """The options of `quantize` and of every optimizer, to annotate a dictionary of them.

    Args:
        **options: See `quantize`.

    Example:
        >>> import lowbit_optax as lowbit
        >>> options: lowbit.Options = {"bits": 4, "full_precision": "*embed*"}
        >>> tx = lowbit.adamw(1e-3, **options)
    """


@dataclasses.dataclass(frozen=True)
class Request:
    """What the options ask for one parameter: a label, and the option that overrules it with 32 bits, if one does."""

    label: Label
    overruled_by: str = ""

    def width(self, field: str) -> Width:
        if self.overruled_by:
            return 32
        return self.label.get(field, _DEFAULT_WIDTH) if isinstance(self.label, Mapping) else self.label


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """`Options`, checked and with their defaults."""

    bits: Bits = _DEFAULT_WIDTH
    full_precision: PyTree = None
    min_size: int = 4096
    block_size: int = 128
    offload: bool = False
    weight_rounding: WeightRounding | None = None
    implementation: Implementation | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Config":
        for name, value in options.items():
            if name in _REPLACED_BY_BITS and value is not None:  # Configurations often spell out Optax's default.
                raise TypeError(f"This optimizer has no {name}. Use bits, for example bits='bfloat16'.")
            if name not in (*DEFAULTS, *_REPLACED_BY_BITS):
                raise TypeError(f"Unexpected keyword argument {name!r}. The options are {', '.join(DEFAULTS)}.")
        return cls(**{name: value for name, value in options.items() if name in DEFAULTS})

    def __post_init__(self) -> None:
        if not callable(self.bits):
            _check_label(self.bits, "bits")
        if not is_integer(self.min_size) or self.min_size < 0:
            raise ValueError(f"min_size must be a whole number of elements, not {self.min_size!r}.")
        if not is_integer(self.block_size) or self.block_size not in range(8, 4097, 8):
            raise ValueError(f"block_size must be a multiple of 8 from 8 to 4096, not {self.block_size!r}.")
        check_choice("offload", self.offload, (False, True))
        check_choice("weight_rounding", self.weight_rounding, (*ROUNDINGS, None))
        check_choice("implementation", self.implementation, (*get_args(Implementation), None))

    def requests(self, params: PyTree, sizes: Mapping[str, int]) -> dict[str, Request]:
        """The request for each path in `sizes`, which counts the elements of whole arrays."""
        # Rules see the same bare shapes in `init` and in `update`, whatever Flax has wrapped them in.
        tree = jax.tree.map(_shape_of, trees.unbox(params))
        labels = _spread(self.bits(tree), tree, "bits") if callable(self.bits) else {}
        exact = self._full_precision(tree)

        def request(path: str, size: int) -> Request:
            label = labels.get(path, self.bits)
            _check_label(label, f"bits for {path!r}")
            reasons = {
                "full_precision": exact.get(path),
                STABLE_EMBEDDING: path.rpartition("/")[2] == STABLE_EMBEDDING,
                "min_size": size < self.min_size,
            }
            return Request(label, next((reason for reason in reasons if reasons[reason]), ""))

        def shared(size: int) -> Request:
            first, *others = (request(path, size) for path in trees.by_name(tree))
            return first if all(other == first for other in others) else Request(first.label, "shared")

        return {path: shared(size) if path == SHARED else request(path, size) for path, size in sizes.items()}

    def _full_precision(self, tree: PyTree) -> dict[str, Any]:
        mask: Any = [self.full_precision] if isinstance(self.full_precision, str) else self.full_precision
        if mask is None:
            return {}
        if isinstance(mask, list | tuple | set | frozenset) and all(isinstance(item, str) for item in mask):
            return {path: True for pattern in mask for path in _matches(pattern, tree, "full_precision")}
        # An Equinox mask is a module of booleans, and may be callable as well.
        is_function = callable(mask) and all(map(callable, jax.tree.leaves(mask)))
        flags = _spread(mask(tree) if is_function else trees.unbox(mask), tree, "full_precision")
        for path, flag in flags.items():
            if np.shape(flag) or np.asarray(flag).dtype != bool:
                raise ValueError(
                    f"full_precision must be patterns or a mask of booleans, but has {flag!r} at {path!r}."
                )
        return flags


DEFAULTS = {field.name: field.default for field in dataclasses.fields(Config)}


def by_path(rules: Mapping[str, Label], default: Label = _DEFAULT_WIDTH) -> Callable[[PyTree], PyTree]:
    """A label function for `bits` that chooses each parameter's format by its path.

    Args:
        rules: Globs on the `/`-joined path, and their formats. The first that matches wins.
        default: The format for all other parameters.

    Returns:
        A function from parameters to their formats. It raises if a pattern decides nothing.

    Example:
        >>> import lowbit_optax as lowbit
        >>> tx = lowbit.adamw(1e-3, bits=lowbit.by_path({"*embed*": 32, "*/attention/*": 8}, default=4))
    """
    if not isinstance(rules, Mapping) or not all(isinstance(pattern, str) for pattern in rules):
        raise ValueError(f"by_path takes a dict from patterns to formats, not {rules!r}.")
    rules = dict(rules)
    for pattern, label in rules.items():
        _check_label(label, f"by_path's rule for {pattern!r}")
    _check_label(default, "by_path's default")

    def labels(params: PyTree) -> PyTree:
        chosen: dict[str, Label] = {}
        for pattern, label in rules.items():
            paths = _matches(pattern, params, "by_path")
            if chosen.keys() >= set(paths):
                raise ValueError(
                    f"The by_path pattern {pattern!r} has no effect: earlier ones take {paths[:3]}. Put it first."
                )
            chosen = dict.fromkeys(paths, label) | chosen
        return trees.with_leaves(params, [chosen.get(path, default) for path in trees.by_name(params)])

    return labels


def check_choice(option: str, value: Any, choices: Collection[Any]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def _check_label(label: PyTree, where: str) -> None:
    for width in label.values() if isinstance(label, Mapping) else [label]:
        if not (is_integer(width) or isinstance(width, str)) or width not in WIDTHS:
            raise ValueError(
                f"Unknown format {width!r} in {where}. Use one of {', '.join(map(repr, WIDTHS))}, a dict of them by "
                "moment such as {'mu': 4, 'nu': 8}, or by_path for rules by parameter."
            )


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _shape_of(leaf: PyTree) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if hasattr(leaf, "shape") else leaf


def _matches(pattern: str, tree: PyTree, option: str) -> list[str]:
    # What `optax.masked` or `partition` has hidden is still a real path, so naming it is no misspelling.
    flat = jax.tree.leaves_with_path(trees.unbox(tree), is_leaf=lambda node: isinstance(node, optax.MaskedNode))
    paths = [trees.name(keys) for keys, _ in flat]
    hidden = [path for path, (_, node) in zip(paths, flat) if isinstance(node, optax.MaskedNode)]
    matched = [path for path in paths if path == pattern or fnmatch.fnmatchcase(path, pattern)]
    matched += [path for path in hidden if pattern.startswith(f"{path}/") or fnmatch.fnmatchcase(f"{path}/", pattern)]
    if matched:
        return matched
    text = pattern.strip("*").lower()
    near = [path for path in paths if text in path.lower()] or difflib.get_close_matches(text, paths, 5, 0)
    raise ValueError(
        f"The {option} pattern {pattern!r} matches no parameter. A pattern must match the whole path, "
        f"and * stands for any text. The nearest paths are {near[:5]}."
    )


def _spread(values: PyTree, tree: PyTree, option: str) -> dict[str, Any]:
    """The value for each of the tree's paths. As in Optax, one value may stand for a whole subtree."""
    spread: dict[str, Any] = {}

    def walk(keys: KeyPath, value: Any, node: PyTree) -> None:
        if not jax.tree.leaves(node):
            return
        if jax.tree_util.all_leaves([value]) or jax.tree_util.all_leaves([node]):
            spread.update({trees.name(keys + more): value for more, _ in jax.tree.leaves_with_path(node)})
            return
        given, needed = _children(value), _children(node)
        for child in given.keys() ^ needed.keys():
            if child in given or jax.tree.leaves(needed[child]):
                fault = "has an entry for no parameter" if child in given else "has no entry for"
                raise ValueError(f"{option} does not fit the parameters: it {fault} {trees.name((*keys, child))!r}.")
        for child in given:
            walk((*keys, child), given[child], needed[child])

    walk((), values, tree)
    return spread


def _children(node: PyTree) -> dict[str, Any]:
    flat = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {trees.name(keys): child for keys, child in flat}
