"""Makes a kernel behave as any JAX operation does: under vmap, under differentiation, and on many devices."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from . import _backends, _shards, xla
from .blocks import Layout, Leaf, Program


def launch(
    program: Program, leaves: Sequence[Leaf], wanted: Sequence[Sequence[Any]], implementation: str | None
) -> list[list[jax.Array]]:
    """Runs `program` on each leaf. `wanted` has the type of each output, or of a total that is to be made of it."""
    layouts = tuple(leaf.layout for leaf in leaves)
    operands = [list(leaf.operands) for leaf in leaves]
    with jax.disable_jit(False):  # A kernel exists only in a compiled program.
        return _launch(program, layouts, tuple(map(tuple, wanted)), implementation, operands)


# Leaves of one shape are traced and lowered once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _launch(
    program: Program, layouts: tuple[Layout, ...], wanted: Any, implementation: str | None, operands: Any
) -> list[list[jax.Array]]:
    def in_xla(operands: Any) -> list[list[jax.Array]]:
        return xla.run(program, list(map(Leaf, layouts, operands)))

    @jax.custom_jvp
    @jax.custom_batching.sequential_vmap
    def in_kernel(operands: Any) -> list[list[jax.Array]]:
        leaves = list(map(Leaf, layouts, operands))
        if _shards.may_be_split(operands):
            return _shards.run(program, leaves, implementation)
        return _backends.run(program, leaves, implementation)

    in_kernel.defjvp(lambda primals, tangents: jax.jvp(in_xla, primals, tangents))
    outputs = _shards.without_explicit_axes(in_kernel, wanted)(operands)
    # Inside shard_map a shard may pack along another axis than the whole array does.
    return [[x.reshape(aval.shape or x.shape) for x, aval in zip(*pair)] for pair in zip(outputs, wanted)]
