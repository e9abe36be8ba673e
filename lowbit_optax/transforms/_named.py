"""Turns one of Optax's functions into ours: the same arguments, plus the options."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax

from ._options import Config
from ._quantize import wrap
from ._rounding import Rounding, is_half

Factory = Callable[..., optax.GradientTransformationExtraArgs]
_OPTIONS = {field.name: field.default for field in dataclasses.fields(Config)}
_REPLACED_BY_BITS = ("mu_dtype", "accumulator_dtype")


def named(rule: Callable[..., optax.GradientTransformation], *, complete: bool) -> Factory:
    """`complete` says that `rule` gives the final update, so that weights can be rounded."""
    name = rule.__name__

    def build(arguments: dict[str, Any], options: dict[str, Any], initial: dict[str, Any]) -> Any:
        if not complete and "weight_rounding" in options:
            raise TypeError(
                f"{name} is not a whole optimizer and cannot round weights. End the chain with round_weights."
            )
        chosen = Config(**options)
        rounding = Rounding.of(chosen.weight_rounding, chosen.offload, complete=complete)
        return wrap(rule(**arguments), chosen, rounding, rule(**arguments | initial) if initial else None)

    factory = with_options(rule, build, complete=complete)
    if rule.__module__.startswith("optax"):
        factory.__doc__ = f"Optax's `{name}` with its state in few bits. It also takes the options of `quantize`."
    return factory


def with_options(rule: Callable[..., Any], build: Callable[..., Any], *, complete: bool) -> Factory:
    """A function with the arguments of `rule` and the options, that calls `build(arguments, options, initial)`."""
    parameters, is_past_dtype = [], False
    for parameter in inspect.signature(rule).parameters.values():
        if parameter.name in _REPLACED_BY_BITS:
            is_past_dtype = True  # What follows goes by keyword, so that a call copied from Optax cannot shift.
        elif parameter.kind != parameter.VAR_KEYWORD:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY) if is_past_dtype else parameter)
    own = inspect.Signature(parameters)

    def factory(*args: Any, injected: tuple[Any, Any] = ({}, {}), **kwargs: Any) -> Any:
        static, initial = injected
        kwargs |= static | {name: _unrounded(kwargs[name], first) for name, first in initial.items()}
        for name in _REPLACED_BY_BITS:
            if kwargs.pop(name, None) is not None:  # None is Optax's default, which configurations often spell out.
                raise TypeError(f"{factory.__name__} has no {name}. Use bits, for example bits='bfloat16'.")
        options = {name: kwargs.pop(name) for name in kwargs.keys() & _OPTIONS.keys()}
        return build(own.bind(*args, **kwargs).arguments, options, initial)

    defaults = _OPTIONS | {"weight_rounding": "stochastic"}
    names = [name for name in defaults if complete or name != "weight_rounding"]
    options = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name]) for name in names]
    factory.__signature__ = _Signature([*parameters, *options])  # type: ignore[attr-defined]
    factory.__name__ = factory.__qualname__ = rule.__name__.lstrip("_")
    factory.__doc__, factory.__module__ = rule.__doc__, "lowbit_optax"
    return factory


def _unrounded(value: Any, first: float) -> Any:
    """`inject_hyperparams` gives hyperparameters the weights' type, and in bfloat16 a `b2` of 0.999 is 1."""
    if not is_half(value):
        return value
    return jnp.where(value == jnp.asarray(first, value.dtype), jnp.float32(first), value.astype(jnp.float32))


class _Signature(inspect.Signature):
    """Keeps the options out of the reach of `optax.inject_hyperparams`.

    That binds a function's signature, and turns every number into an array and every function into a schedule. The
    options decide the state's shapes and must stay as they are, so they are bound as one argument that it passes on
    untouched. The first values of the hyperparameters go with them, since the formats depend on the decay rates.
    """

    def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        options = {name: kwargs.pop(name) for name in list(kwargs) if name in _OPTIONS or name.endswith("_dtype")}
        parameters = [parameter for name, parameter in self.parameters.items() if name not in _OPTIONS]
        bound = inspect.Signature(parameters).bind(*args, **kwargs)
        bound.apply_defaults()
        initial = {name: value for name, value in bound.arguments.items() if isinstance(value, int | float)}
        injected = inspect.Parameter("injected", inspect.Parameter.KEYWORD_ONLY)
        return inspect.Signature([*parameters, injected]).bind(*args, **kwargs, injected=(options, initial))
