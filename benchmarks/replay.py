"""Steps an optimizer through gradients that do not depend on it, and compares its updates with a reference's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax


def replay(tx: optax.GradientTransformation, gradients: np.ndarray) -> np.ndarray:
    """The update at each step, for the gradients of one parameter stacked along the first axis."""
    params = jnp.zeros(gradients.shape[1:])

    def step(state, gradient):
        update, state = tx.update(gradient, state, params)
        return state, update

    return np.asarray(jax.jit(lambda state, gs: jax.lax.scan(step, state, gs)[1])(tx.init(params), gradients))


def summed(updates: np.ndarray, steps: int = 100) -> np.ndarray:
    """How far each weight moves in each run of so many steps."""
    return updates.reshape(-1, steps, *updates.shape[1:]).sum(1)


def relative_error(updates: np.ndarray, reference: np.ndarray) -> float:
    """The norm of the difference over the norm of the reference, over all steps and elements."""
    return size(updates - reference, reference)


def size(updates: np.ndarray, reference: np.ndarray) -> float:
    """One norm over the other."""
    return float(np.sqrt(np.square(updates).sum(dtype=np.float64) / np.square(reference).sum(dtype=np.float64)))
