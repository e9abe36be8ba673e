"""torch's meaning of each optimizer's arguments, as a chain of Optax's transformations.

Each rule takes the options, then the hyperparameters. Those that are numbers may be traced.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
import optax.contrib
import torch
from jax.typing import ArrayLike

from ... import transforms
from ...transforms import Options
from ...trees import PyTree
from .._tensors import jax_dtype

Transformation: TypeAlias = optax.GradientTransformation

# The factor on Muon's learning rate for a matrix of each shape.
_MUON_SCALES: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


def adam(
    options: Options,
    *,
    lr: ArrayLike,
    betas: Sequence[ArrayLike],
    eps: ArrayLike,
    weight_decay: ArrayLike,
    amsgrad: bool,
    maximize: bool,
    decoupled_weight_decay: bool = True,
) -> Transformation:
    scaling = (_amsgrad if amsgrad else optax.scale_by_adam)(betas[0], betas[1], eps)
    parts = [scaling, optax.add_decayed_weights(weight_decay)]
    return _complete(options, lr, maximize, *(parts if decoupled_weight_decay else parts[::-1]))


def sgd(
    options: Options,
    *,
    lr: ArrayLike,
    momentum: ArrayLike,
    dampening: ArrayLike,
    weight_decay: ArrayLike,
    nesterov: bool,
    maximize: bool,
) -> Transformation:
    parts = [optax.add_decayed_weights(weight_decay)]
    if _is_on(momentum):
        parts.append(optax.scale_by_schedule(lambda count: jnp.where(count > 0, 1 - dampening, 1)))
        parts.append(optax.trace(momentum, nesterov))
    return _complete(options, lr, maximize, *parts)


def rmsprop(
    options: Options,
    *,
    lr: ArrayLike,
    alpha: ArrayLike,
    eps: ArrayLike,
    weight_decay: ArrayLike,
    momentum: ArrayLike,
    centered: bool,
    maximize: bool,
) -> Transformation:
    scaling = (optax.scale_by_stddev if centered else optax.scale_by_rms)(alpha, eps, eps_in_sqrt=False)
    averaging = optax.trace(momentum) if _is_on(momentum) else optax.identity()
    # A schedule keeps the count that torch's state has.
    return _complete(options, lambda _: lr, maximize, optax.add_decayed_weights(weight_decay), scaling, averaging)


def adagrad(
    options: Options,
    *,
    lr: ArrayLike,
    lr_decay: ArrayLike,
    weight_decay: ArrayLike,
    initial_accumulator_value: float,
    eps: ArrayLike,
    maximize: bool,
) -> Transformation:
    if not initial_accumulator_value >= 0:
        raise ValueError(f"initial_accumulator_value must not be negative, not {initial_accumulator_value!r}.")
    summing = optax.scale_by_rss(initial_accumulator_value)

    def update(gradients: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        _, state = summing.update(gradients, state)  # Optax adds eps under the root, and torch outside it.
        return jax.tree.map(lambda g, total: g / (jnp.sqrt(total) + eps), gradients, state.sum_of_squares), state

    parts = optax.add_decayed_weights(weight_decay), Transformation(summing.init, update)
    return _complete(options, lambda count: lr / (1 + count * lr_decay), maximize, *parts)


def muon(
    options: Options,
    *,
    lr: ArrayLike,
    weight_decay: ArrayLike,
    momentum: ArrayLike,
    nesterov: bool,
    ns_coefficients: tuple[float, float, float],
    eps: ArrayLike,
    ns_steps: int,
    adjust_lr_fn: str | None,
) -> Transformation:
    if adjust_lr_fn not in _MUON_SCALES:
        raise ValueError(
            f"Adjust learning rate function {adjust_lr_fn} is not supported. adjust_lr_fn takes {list(_MUON_SCALES)}."
        )
    if len(ns_coefficients) != 3:
        raise ValueError(f"ns_coefficients must be 3 numbers, not {ns_coefficients!r}.")
    # torch's average has no bias correction and Optax's has, so Optax's Muon only orthogonalises here.
    newton_schulz = optax.contrib.scale_by_muon(ns_coefficients, ns_steps, beta=0.0, eps=eps, nesterov=False)

    def orthogonalised(update: jax.Array, _: object) -> jax.Array:
        return newton_schulz.update(update, newton_schulz.init(update))[0] * _MUON_SCALES[adjust_lr_fn](*update.shape)

    averaging = [optax.scale(1 - momentum), optax.trace(momentum, nesterov)] if _is_on(momentum) else []
    parts = optax.stateless_with_tree_map(orthogonalised), optax.add_decayed_weights(weight_decay)
    return _complete(options, lr, False, *averaging, *parts)


def lion(options: Options, *, lr: ArrayLike, betas: Sequence[ArrayLike], weight_decay: ArrayLike) -> Transformation:
    return transforms.lion(lr, betas[0], betas[1], weight_decay=weight_decay, **options)


def ademamix(options: Options, *, lr: ArrayLike, betas: Sequence[ArrayLike], **arguments: Any) -> Transformation:
    return transforms.ademamix(lr, betas[0], betas[1], betas[2], **arguments, **options)


def lamb(options: Options, *, lr: ArrayLike, betas: Sequence[ArrayLike], **arguments: Any) -> Transformation:
    return transforms.lamb(lr, betas[0], betas[1], **arguments, **options)


def lars(options: Options, *, lr: ArrayLike, **arguments: Any) -> Transformation:
    return transforms.lars(lr, **arguments, **options)


def anyprecision_adamw(
    options: Options, *, lr: ArrayLike, betas: Sequence[ArrayLike], **arguments: Any
) -> Transformation:
    arguments = {name: jax_dtype(x) if isinstance(x, torch.dtype) else x for name, x in arguments.items()}
    arguments |= {name: x for name, x in options.items() if name != "bits" and x is not None}
    return transforms.anyprecision_adamw(lr, betas[0], betas[1], **arguments)


def _complete(
    options: Options, lr: ArrayLike | Callable[[jax.Array], ArrayLike], maximize: bool, *parts: Transformation
) -> Transformation:
    rule = optax.chain(optax.scale(-1) if maximize else optax.identity(), *parts, optax.scale_by_learning_rate(lr))
    rounded: Options = {**options, "weight_rounding": options["weight_rounding"] or "stochastic"}
    return transforms.quantize(rule, **rounded)


def _is_on(momentum: ArrayLike) -> bool:
    return isinstance(momentum, jax.Array) or momentum != 0


def _amsgrad(b1: ArrayLike, b2: ArrayLike, eps: ArrayLike) -> Transformation:
    """torch takes the maximum before the bias correction, and Optax after, so the correction is applied outside."""

    def update(gradients: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        root = jnp.sqrt(1 - b2 ** optax.safe_increment(state.count))
        updates, state = optax.scale_by_amsgrad(b1, b2, eps * root, bias_correction_nu=False).update(gradients, state)
        return optax.tree.scale(root, updates), state

    return Transformation(optax.scale_by_amsgrad().init, update)
