"""An embedding layer that trains stably beside low-bit state."""

import weakref
from typing import Any

import torch

# A mark on the weight itself would be lost to deepcopy, to_empty and FSDP, which all replace the parameter.
_layers: "weakref.WeakSet[StableEmbedding]" = weakref.WeakSet()


class StableEmbedding(torch.nn.Embedding):
    """A Xavier-uniform embedding, then layer norm. The optimizers here keep its weight's state in 32 bits.

    Its `state_dict` has the keys of bitsandbytes' layer.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The length of each.
        *args, **kwargs: The other arguments of `torch.nn.Embedding`, such as `padding_idx`.

    Example:
        >>> import torch, lowbit_optax.torch as lowbit
        >>> lowbit.StableEmbedding(1000, 64)(torch.arange(3)).shape
        torch.Size([3, 64])
    """

    def __init__(self, num_embeddings: int, embedding_dim: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(num_embeddings, embedding_dim, *args, **kwargs)
        self.norm = torch.nn.LayerNorm(self.embedding_dim, device=self.weight.device)
        _layers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _layers.add(self)

    def reset_parameters(self) -> None:
        torch.nn.init.xavier_uniform_(self.weight)
        if self.padding_idx is not None:
            with torch.no_grad():
                self.weight[self.padding_idx].zero_()

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows, norm = super().forward(input), self.norm
        normed = torch.nn.functional.layer_norm(
            rows.float(), norm.normalized_shape, norm.weight.float(), norm.bias.float(), norm.eps
        )
        return normed.to(rows.dtype)


def stable_weights() -> set[torch.Tensor]:
    """The weight of every `StableEmbedding` that exists."""
    return {layer.weight for layer in _layers}
