"""Makes a kernel behave as any JAX operation does: under vmap, under differentiation, and on many devices."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from ..backends import xla
from ..blocks import Layout, Leaf, Program, without_rows
from ..trees import PyTree
from . import _platforms, _shards

# The `value` of a "select_n" that always takes its first choice, and has the derivative of its second.
STRAIGHT_THROUGH = "straight through"


def is_on_one_cpu(arrays: Sequence[jax.Array]) -> bool:
    """Whether these arrays are likely to be compiled for one CPU device. Either answer gives right results."""
    return jax.default_backend() == "cpu" and not _shards.may_be_split(arrays)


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
    operands: list[list[Any]] = [list(leaves[0].operands)]
    operands += [[None if port.shared else x for port, x in zip(program.inputs, leaf.operands)] for leaf in leaves[1:]]
    with jax.disable_jit(False):  # A kernel exists only in a compiled program.
        return _launch(program, layouts, tuple(map(tuple, wanted)), implementation, operands, list(after))


# Leaves of one shape are traced and lowered once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _launch(
    program: Program,
    layouts: tuple[Layout, ...],
    wanted: Any,
    implementation: str | None,
    operands: PyTree,
    after: PyTree,
) -> list[list[jax.Array]]:
    def as_leaves(operands: PyTree) -> list[Leaf]:
        filled = [[first if x is None else x for first, x in zip(operands[0], own)] for own in operands]
        return list(map(Leaf, layouts, filled))

    @jax.custom_jvp
    @jax.custom_batching.sequential_vmap
    def in_kernel(operands: PyTree, after: PyTree) -> list[list[jax.Array]]:
        leaves = as_leaves(operands)
        if _shards.may_be_split(operands):
            return _shards.run(program, leaves, implementation)
        return _platforms.run_on_one_device(program, leaves, implementation, after)

    def derivative(primals: Any, tangents: Any) -> Any:
        # Only what varies is differentiated. A tangent of zeros would turn to NaN at the root of a zero moment.
        structure: Any
        arrays, structure = jax.tree.flatten(primals[0])
        varying = {i: t for i, t in enumerate(structure.flatten_up_to(tangents[0])) if not isinstance(t, SymbolicZero)}

        def in_xla(changed: dict[int, jax.Array]) -> list[list[jax.Array]]:
            operands = structure.unflatten(changed.get(i, x) for i, x in enumerate(arrays))
            return without_rows(xla.run, _unrounded(program), as_leaves(operands))

        return in_kernel(*primals), jax.jvp(in_xla, [{i: arrays[i] for i in varying}], [varying])[1]

    in_kernel.defjvp(derivative, symbolic_zeros=True)
    return _shards.without_explicit_axes(lambda operands: in_kernel(operands, after), wanted)(operands)


def _unrounded(program: Program) -> Program:
    """The program whose derivative stands for this one's."""
    ops = [op._replace(args=(*op.args[::2], op.args[2])) if op.value == STRAIGHT_THROUGH else op for op in program.ops]
    return dataclasses.replace(program, ops=tuple(ops))
