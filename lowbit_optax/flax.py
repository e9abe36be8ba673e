"""Layers for Flax linen."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from .transforms import STABLE_EMBEDDING

__all__ = ["StableEmbed"]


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
