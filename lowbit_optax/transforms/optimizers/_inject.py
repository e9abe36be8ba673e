"""What `optax.inject_hyperparams` needs of a function that makes an optimizer.

It binds the function's signature, and turns every number into an array and every function into a schedule. The options
decide the state's shapes and must stay as they are, so they are bound as one argument that it passes on untouched. The
first values of the hyperparameters go with them, since the formats depend on the decay rates.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from .._halves import is_half
from .._options import DEFAULTS
from .._quantize import planned_as

P = ParamSpec("P")


def injectable(
    factory: Callable[P, optax.GradientTransformationExtraArgs],
) -> Callable[P, optax.GradientTransformationExtraArgs]:
    """`factory`, whose last parameter is `**options`, with each of those named in its signature."""

    @functools.wraps(factory)
    def wrapped(*args: Any, **kwargs: Any) -> optax.GradientTransformationExtraArgs:
        options, initial = kwargs.pop("injected", ({}, {}))
        kwargs |= options | {name: _unrounded(kwargs[name], first) for name, first in initial.items()}
        tx = factory(*args, **kwargs)
        return planned_as(tx, factory(*args, **kwargs | initial)) if initial else tx

    *own, _ = inspect.signature(factory).parameters.values()
    (typed,) = inspect.get_annotations(factory, eval_str=True)["options"].__args__
    taken = [name for name in DEFAULTS if name in typed.__annotations__]
    named = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=DEFAULTS[name]) for name in taken]
    wrapped.__signature__ = _Signature([*own, *named])  # type: ignore[attr-defined]
    return wrapped


def _unrounded(value: Any, first: float) -> ArrayLike:
    """`inject_hyperparams` gives hyperparameters the weights' type, and in bfloat16 a `b2` of 0.999 is 1."""
    if not is_half(value):
        return value
    return jnp.where(value == jnp.asarray(first, value.dtype), jnp.float32(first), value.astype(jnp.float32))


class _Signature(inspect.Signature):
    def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        options = {name: kwargs.pop(name) for name in list(kwargs) if name in DEFAULTS or name.endswith("_dtype")}
        parameters = [parameter for name, parameter in self.parameters.items() if name not in DEFAULTS]
        bound = inspect.Signature(parameters).bind(*args, **kwargs)
        bound.apply_defaults()
        initial = {name: value for name, value in bound.arguments.items() if isinstance(value, int | float)}
        injected = inspect.Parameter("injected", inspect.Parameter.KEYWORD_ONLY)
        return inspect.Signature([*parameters, injected]).bind(*args, **kwargs, injected=(options, initial))
