"""Tells when a function's last trace is still good.

A schedule may read a Python value that has changed since, so the user's code is always traced again, as plain Optax
runs it again. Optax's functions and ours depend only on what they close over, and that can be compared.
"""

import enum
import functools
import types
from collections.abc import Hashable
from typing import Any

import numpy as np

_PURE_PACKAGES = ("optax", "lowbit_optax", "jax")
_VALUES = (type(None), int, float, complex, str, bytes, frozenset, type, enum.Enum, np.generic, np.dtype)


class _OpaqueError(Exception):
    """What an object does may change with no sign of it."""


def snapshot(*objects: Any) -> Hashable | None:
    """A value that changes whenever what `objects` do might, or None if they hold code or data of the user's."""
    try:
        return _snapshot(objects, {})
    except _OpaqueError:
        return None


def _snapshot(x: Any, seen: dict[int, tuple[int, Any]]) -> Any:
    if isinstance(x, _VALUES):
        return type(x), x
    if id(x) in seen:
        return seen[id(x)][0]
    seen[id(x)] = len(seen), x  # Holding it keeps its id from being used again.
    return getattr(x, "__code__", type(x)), *[_snapshot(part, seen) for part in _parts(x)]


def _parts(x: Any) -> Any:
    if isinstance(x, types.FunctionType) and _is_pure(x.__globals__.get("__name__", "")):
        return [*map(_contents, x.__closure__ or ()), x.__defaults__, x.__kwdefaults__]
    if isinstance(x, dict) and not callable(x):
        return [*x, *x.values()]
    if isinstance(x, tuple | list) and not callable(x):
        return x
    if isinstance(x, functools.partial):
        return x.func, x.args, x.keywords
    if isinstance(x, types.MethodType):
        return x.__func__, x.__self__
    if _is_pure(type(x).__module__) and getattr(x, "__dict__", None) and not hasattr(x, "dtype"):
        return [vars(x)]
    raise _OpaqueError


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is set only in a branch that was not taken.
        return None


def _is_pure(module: str) -> bool:
    return module.partition(".")[0] in _PURE_PACKAGES
