"""Takes the optimizer's step inside the backward pass, so that the gradients are never all held."""

from ._step import step_in_backward

__all__ = ["step_in_backward"]
