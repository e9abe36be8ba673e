"""An update and its application in one pass over memory."""

from typing import Any

import jax
import optax

from .. import fusion


def step(tx: optax.GradientTransformation, grads: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
    """`tx.update` and then `optax.apply_updates`, fused so that the updates never reach memory.

    Under `jax.jit`, donate `params` and `state` and both are written in place. Take them in the order that they are
    returned, `params` first: JAX pairs donated arrays with results by shape, and a crossed pair costs a copy.

    Args:
        tx: Any Optax transformation. The elementwise parts of a chain join the kernel.
        grads: The gradients.
        state: The state of `tx`.
        params: The parameters.
        **extra: Passed on to `tx.update`.

    Returns:
        The new parameters and the new state.

    Example:
        >>> import jax.numpy as jnp, lowbit_optax as lowbit
        >>> tx, params = lowbit.adamw(1e-3), {"w": jnp.ones((64, 128))}
        >>> params, state = lowbit.step(tx, {"w": jnp.ones((64, 128))}, tx.init(params), params)
    """
    args = params, state, grads, extra, tx.update
    return _update_and_apply(*args) if _would_copy_weights(*args) else _fused(*args)


def _update_and_apply(params: Any, state: Any, grads: Any, extra: dict[str, Any], update: Any) -> tuple[Any, Any]:
    updates, state = update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


_fused, _traced = fusion.fuse(_update_and_apply), fusion.trace(_update_and_apply)


def _would_copy_weights(params: Any, state: Any, grads: Any, *rest: Any) -> bool:
    """Whether a backward pass may still have to read a weight when that weight's kernel can run.

    XLA's CPU compiler then copies every weight twice rather than make the kernel wait, which costs more time and
    memory than a second pass does. A rule that needs all the gradients, as a global norm does, waits by itself.
    """
    gradients = jax.tree.leaves(grads)
    if fusion.is_fusing() or jax.default_backend() != "cpu" or not any(map(fusion.is_computed, gradients)):
        return False
    graph, arrays, _ = _traced(params, state, grads, *rest)
    needed = set(graph.outputs[:1])
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
    unused = {id(array) for value, array in zip(graph.inputs, arrays) if value not in needed}
    return any(id(gradient) in unused for gradient in gradients)
