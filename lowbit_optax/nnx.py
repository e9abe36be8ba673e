"""Layers for Flax NNX."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

__all__ = ["StableEmbed"]


class StableEmbed(nnx.Module):
    """A Xavier-uniform embedding followed by layer norm, whose optimizer state stays in 32 bits.

    The table is the parameter "stable_embedding". Every optimizer here keeps the state of that name in float32.

    Args:
        num_embeddings: The size of the vocabulary.
        features: The size of each embedding.
        dtype: The type of the result; by default that of the parameters.
        param_dtype: The type of the parameters.
        embedding_init: Initialises the table. Wrap it in `nnx.with_partitioning` to shard it.
        rngs: The source of the initial values.

    Example:
        >>> import flax.nnx, jax.numpy as jnp, lowbit_optax as lowbit
        >>> lowbit.nnx.StableEmbed(100, 16, rngs=flax.nnx.Rngs(0))(jnp.arange(4)).shape
        (4, 16)
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: nnx.Initializer = nnx.initializers.xavier_uniform(),  # noqa: B008
        rngs: nnx.Rngs,
    ) -> None:
        self.dtype = dtype
        self.stable_embedding = nnx.Param(embedding_init(rngs.params(), (num_embeddings, features), param_dtype))
        self.norm = nnx.LayerNorm(features, epsilon=1e-5, dtype=dtype, param_dtype=param_dtype, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.norm(jnp.take(self.stable_embedding[...], tokens, axis=0))

    def attend(self, query: jax.Array) -> jax.Array:
        """The logits of a language model that ties its output to this table."""
        table = self.stable_embedding[...]
        dtype = self.dtype or jnp.result_type(query, table)
        return query.astype(dtype) @ table.astype(dtype).T
