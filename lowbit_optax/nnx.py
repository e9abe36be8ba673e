"""An optimizer and a layer for Flax NNX."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from .transforms import step
from .trees import PyTree

__all__ = ["Optimizer", "StableEmbed"]


class Optimizer(nnx.Optimizer):
    """`nnx.Optimizer`, with `update` through `step`. Checkpoints of the two are interchangeable.

    Args:
        model: The module to train.
        tx: Any Optax transformation.
        wrt: A filter for the variables to train, usually `nnx.Param`.
        graph: As in `nnx.Optimizer`.

    Example:
        >>> import flax.nnx as nnx, jax.numpy as jnp, lowbit_optax as lowbit
        >>> model = nnx.Linear(64, 128, rngs=nnx.Rngs(0))
        >>> optimizer = lowbit.nnx.Optimizer(model, lowbit.adamw(1e-3), wrt=nnx.Param)
        >>> changes = optimizer.update(model, nnx.grad(lambda model: model(jnp.ones(64)).sum())(model))
    """

    def update(self, model: nnx.Module, grads: PyTree, /, **kwargs: Any) -> PyTree:
        """Takes one step, in place.

        Args:
            model: The module.
            grads: Its gradients.
            **kwargs: Passed on to `tx.update`.

        Returns:
            How far each weight moved. Under `jit` that costs nothing unless it is used.
        """
        old, grads = (nnx.as_pure(nnx.state(node, self.wrt, graph=self.graph)) for node in (model, grads))
        params, state = step(self.tx, grads, nnx.as_pure(self.opt_state), old, **nnx.as_pure(kwargs))
        nnx.update(model, params)
        nnx.update(self.opt_state, nnx.state(state, graph=self.graph))
        self.step[...] += 1
        return jax.tree.map(jnp.subtract, params, old)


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
