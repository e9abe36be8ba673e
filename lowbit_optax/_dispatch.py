"""Makes a kernel behave as any JAX operation does: under vmap, under differentiation, and on many devices."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from . import _backends, _shards, xla
from .blocks import Layout, Leaf, Program, without_rows


def launch(
    program: Program,
    leaves: Sequence[Leaf],
    wanted: Sequence[Sequence[Any]],
    implementation: str | None,
    after: Sequence[jax.Array],
) -> list[list[jax.Array]]:
    """Runs `program` on each leaf.

    `wanted` has the type of each output, or of the reduction that is to be made of it. On a single CPU device the
    kernel waits for the arrays in `after`.
    """
    layouts = tuple(leaf.layout for leaf in leaves)
    operands = [list(leaf.operands) for leaf in leaves]
    with jax.disable_jit(False):  # A kernel exists only in a compiled program.
        return _launch(program, layouts, tuple(map(tuple, wanted)), implementation, operands, list(after))


# Leaves of one shape are traced and lowered once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _launch(
    program: Program, layouts: tuple[Layout, ...], wanted: Any, implementation: str | None, operands: Any, after: Any
) -> list[list[jax.Array]]:
    def in_xla(operands: Any, after: Any) -> list[list[jax.Array]]:
        return without_rows(xla.run, program, list(map(Leaf, layouts, operands)))

    @jax.custom_jvp
    @jax.custom_batching.sequential_vmap
    def in_kernel(operands: Any, after: Any) -> list[list[jax.Array]]:
        leaves = list(map(Leaf, layouts, operands))
        if _shards.may_be_split(operands):
            return _shards.run(program, leaves, implementation)
        return _backends.run(program, leaves, implementation, after)

    in_kernel.defjvp(lambda primals, tangents: jax.jvp(in_xla, primals, tangents))
    return _shards.without_explicit_axes(lambda operands: in_kernel(operands, after), wanted)(operands)
