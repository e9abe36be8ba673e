"""A whole training step, with the optimizer's part inside the backward pass."""

from collections.abc import Callable
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import jax
import optax

from ..transforms import accumulator_of, check_transformation, step
from ..trees import PyTree
from ._gradients import Gradients
from ._run import Stepper

P = ParamSpec("P")
T = TypeVar("T")


def step_in_backward(
    loss: Callable[Concatenate[PyTree, P], T], tx: optax.GradientTransformation, *, has_aux: bool = False
) -> Callable[Concatenate[PyTree, PyTree, P], tuple[PyTree, PyTree, T]]:
    """A training step that updates each layer as soon as its gradient is known, and so never holds all the gradients.

    The result is that of `jax.value_and_grad` and then `step`, with the same state. Where `tx` needs something of all
    the gradients before it can use any, as `clip_by_global_norm` and `apply_if_finite` do, the backward pass runs
    twice. Inside `accumulate` it needs no second pass. If a gradient has to be held whole, a warning says why.

    Args:
        loss: A function of the parameters and of any other arguments. Its layers may be unrolled or under a scan.
        tx: Any Optax transformation. If it takes extra arguments, it is given the loss as `value`.
        has_aux: Whether `loss` returns a pair, of which the first is the loss.

    Returns:
        A function `f(params, state, *args, **kwargs)` that returns the new parameters, the new state, and what
        `loss(params, *args, **kwargs)` does. Put it under `jax.jit`, and donate its first two arguments.

    Example:
        >>> import jax, jax.numpy as jnp, lowbit_optax as lowbit
        >>> def loss(layers, x):
        ...     return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, layers)[0].sum()
        >>> tx, params = lowbit.adamw(1e-3, bits=4), jnp.zeros((3, 128, 128))
        >>> train_step = jax.jit(lowbit.step_in_backward(loss, tx), donate_argnums=(0, 1))
        >>> params, state, value = train_step(params, tx.init(params), jnp.ones((8, 128)))
    """
    check_transformation(tx, "step_in_backward takes (loss, tx)")
    accumulator = accumulator_of(tx)

    def train_step(params: PyTree, state: PyTree, /, *args: P.args, **kwargs: P.kwargs) -> tuple[PyTree, PyTree, Any]:
        def with_aux(params: PyTree) -> tuple[jax.Array, PyTree]:
            result: Any = loss(params, *args, **kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(f"With has_aux=True the loss must return a pair, not a {type(result).__name__}.")
            return result if has_aux else (result, None)

        gradients = Gradients(with_aux, params)
        value, aux = gradients.forward()
        extra = {"value": value} if isinstance(tx, optax.GradientTransformationExtraArgs | optax.MultiSteps) else {}

        def take_step(kept: PyTree, grads: PyTree) -> PyTree:
            return step(tx, grads, kept[1], kept[0], **extra)

        if accumulator:
            state = Stepper(accumulator.add, state, gradients).run(value)
            params, state = accumulator.step_if_due(gradients.types, state, params, extra)
        else:
            params, state = Stepper(take_step, (params, state), gradients).run(value)
        params, state, value = _final((params, state, value))
        return params, state, (value, aux) if has_aux else value

    return train_step


@jax.custom_jvp
def _final(tree: PyTree) -> PyTree:
    return tree


@_final.defjvp
def _refuse(*_: PyTree) -> NoReturn:
    raise TypeError("step_in_backward cannot be differentiated. Use jax.value_and_grad and lowbit.step.")
