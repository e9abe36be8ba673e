"""A train state and a layer for Flax linen."""

from collections.abc import Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state
from jax.typing import DTypeLike

from .transforms import STABLE_EMBEDDING, step
from .trees import PyTree

__all__ = ["StableEmbed", "TrainState"]


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, with `apply_gradients` through `step`. Checkpoints of the two are interchangeable.

    Attributes:
        step: The count of calls to `apply_gradients`.
        apply_fn: Usually the model's `apply`.
        params: The parameters.
        tx: Any Optax transformation.
        opt_state: Its state.

    Example:
        >>> import jax.numpy as jnp, lowbit_optax as lowbit
        >>> params = {"w": jnp.ones((64, 128))}
        >>> state = lowbit.flax.TrainState.create(apply_fn=None, params=params, tx=lowbit.adamw(1e-3))
        >>> state.apply_gradients(grads=params).step
        1
    """

    def apply_gradients(self, *, grads: PyTree, **kwargs: Any) -> Self:
        """The state after one step.

        Args:
            grads: A tree like `params`.
            **kwargs: Other fields to replace.
        """
        if isinstance(grads, Mapping) and OVERWRITE_WITH_GRADIENT in grads:  # Flax's fp8 layers keep scales there.
            weights, opt_state = step(self.tx, grads["params"], self.opt_state, self.params["params"])
            params = {"params": weights, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        else:
            params, opt_state = step(self.tx, grads, self.opt_state, self.params)
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **kwargs)


class StableEmbed(nn.Module):
    """A Xavier-uniform embedding followed by layer norm, whose optimizer state stays in 32 bits.

    The table is the parameter "stable_embedding". Every optimizer here keeps the state of that name in float32.

    Attributes:
        num_embeddings: The size of the vocabulary.
        features: The size of each embedding.
        dtype: The type of the result; by default that of the parameters.
        param_dtype: The type of the parameters.
        embedding_init: Initialises the table. Wrap it in `nn.with_partitioning` to shard it.

    Example:
        >>> import jax, jax.numpy as jnp, lowbit_optax as lowbit
        >>> variables = lowbit.flax.StableEmbed(100, 16).init(jax.random.key(0), jnp.arange(4))
    """

    num_embeddings: int
    features: int
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    embedding_init: nn.initializers.Initializer = nn.initializers.xavier_uniform()

    def setup(self) -> None:
        shape = (self.num_embeddings, self.features)
        self.table = self.param(STABLE_EMBEDDING, self.embedding_init, shape, self.param_dtype)
        self.norm = nn.LayerNorm(epsilon=1e-5, dtype=self.dtype, param_dtype=self.param_dtype)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.norm(jnp.take(self.table, tokens, axis=0))

    def attend(self, query: jax.Array) -> jax.Array:
        """The logits of a language model that ties its output to this table."""
        query, table = nn.dtypes.promote_dtype(query, self.table, dtype=self.dtype)
        return query @ table.T
