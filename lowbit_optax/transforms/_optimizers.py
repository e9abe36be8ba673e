"""The optimizers that have names here. Each is Optax's own, under `quantize`."""

import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
import optax.contrib

from ._named import named


def _with_warm_up(rule: Callable[..., optax.GradientTransformation]) -> Callable[..., optax.GradientTransformation]:
    """Adds the warm-up schedules of the AdEMAMix paper (arXiv 2409.03137)."""
    signature = inspect.signature(rule)

    def warmed(*, t_alpha: Any = None, t_beta3: Any = None, **arguments: Any) -> optax.GradientTransformation:
        b1, b3, alpha = (arguments.get(name, signature.parameters[name].default) for name in ("b1", "b3", "alpha"))

        def warm_b3(count: Any) -> Any:
            done = _progress(count, t_beta3)  # The half-life, which goes as 1 / log(b), grows linearly.
            return jnp.where(done < 1, jnp.exp(1 / ((1 - done) / jnp.log(b1) + done / jnp.log(b3))), b3)

        for name, steps, value in (("t_alpha", t_alpha, alpha), ("t_beta3", t_beta3, b3)):
            if steps is not None and (callable(value) or (isinstance(steps, int | float) and steps < 0)):
                raise ValueError(f"{name} must be a number of steps, and cannot warm up what is already a schedule.")
        if t_alpha is not None:
            arguments["alpha"] = lambda count: alpha * _progress(count, t_alpha)
        if t_beta3 is not None:
            arguments["b3"] = warm_b3
        return rule(**arguments)

    added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in ("t_alpha", "t_beta3")]
    warmed.__signature__ = signature.replace(parameters=[*signature.parameters.values(), *added])  # type: ignore[attr-defined]
    warmed.__name__ = rule.__name__
    warmed.__doc__ = f"""Optax's `{rule.__name__}` with its state in few bits. It also takes the options of `quantize`.

    `alpha` rises from 0 over the first `t_alpha` steps, and `b3` from `b1` over the first `t_beta3`.
    """
    return warmed


def _progress(count: Any, steps: Any) -> Any:
    return jnp.minimum((count + 1) / jnp.maximum(steps, 1), 1)


adagrad = named(optax.adagrad, complete=True)
adam = named(optax.adam, complete=True)
adamw = named(optax.adamw, complete=True)
ademamix = named(_with_warm_up(optax.contrib.ademamix), complete=True)
amsgrad = named(optax.amsgrad, complete=True)
lamb = named(optax.lamb, complete=True)
lars = named(optax.lars, complete=True)
lion = named(optax.lion, complete=True)
muon = named(optax.contrib.muon, complete=True)
rmsprop = named(optax.rmsprop, complete=True)
sgd = named(optax.sgd, complete=True)

scale_by_adam = named(optax.scale_by_adam, complete=False)
scale_by_ademamix = named(_with_warm_up(optax.contrib.scale_by_ademamix), complete=False)
scale_by_amsgrad = named(optax.scale_by_amsgrad, complete=False)
scale_by_lion = named(optax.scale_by_lion, complete=False)
scale_by_rms = named(optax.scale_by_rms, complete=False)
trace = named(optax.trace, complete=False)
