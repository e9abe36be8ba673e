"""Makes a kernel behave as any JAX operation does: under vmap, under differentiation, and on many devices."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.backend import get_default_device

from ..backends import xla
from ..blocks import Kind, Leaf, Program, without_rows
from . import _auto, _explicit
from ._batches import as_rows
from ._job import Job
from ._meshes import may_be_split, mesh_of, without_explicit_axes
from ._platforms import regroup, run_on_one_device

# The `value` of a "select_n" that always takes its first choice, and has the derivative of its second.
STRAIGHT_THROUGH = "straight through"


def is_on_one_cpu(arrays: Sequence[jax.Array]) -> bool:
    """Whether these arrays are likely to be compiled for one CPU device. Either answer gives right results."""
    return get_default_device().platform == "cpu" and not may_be_split(arrays)


def launch(
    program: Program,
    leaves: Sequence[Leaf],
    wanted: Sequence[Sequence[ShapedArray]],
    implementation: str | None,
    after: Sequence[jax.Array],
    weights: int = 0,
) -> list[list[jax.Array]]:
    """Runs `program` on each leaf.

    `wanted` has the type of each output, or of the reduction that is to be made of it. On a single CPU device the
    kernel waits for the arrays in `after`. `weights` counts the elements in all the leaves of the step.
    """
    operands = [x for leaf in leaves for x in leaf.operands]
    job = Job(program, tuple(leaf.layout for leaf in leaves), implementation, weights if may_be_split(operands) else 0)
    specs = [spec for leaf, types in zip(leaves, wanted) for spec in _specs(program, leaf, types)]
    with jax.disable_jit(False):  # A kernel exists only in a compiled program.
        return regroup(_launch(job, specs, operands, after), len(leaves))


def _specs(program: Program, leaf: Leaf, wanted: Sequence[ShapedArray]) -> list[jax.P]:
    """How each output is split along Explicit axes. The terms of a reduction are split as the scales are."""
    scales = (x for port, x in zip(program.inputs, leaf.operands) if port.kind == Kind.BLOCK)
    terms = next((jax.typeof(x).sharding.spec for x in scales), jax.P())
    return [aval.sharding.spec if aval.shape else terms for aval in wanted]


def _launch(job: Job, specs: Sequence[jax.P], operands: list[jax.Array], after: Sequence[jax.Array]) -> list[jax.Array]:
    ports = job.program.inputs
    own = [None if i >= len(ports) and ports[i % len(ports)].shared else x for i, x in enumerate(operands)]
    return _traced(job, tuple(specs), own, list(after))


# Leaves of one shape are traced and lowered once.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _traced(job: Job, specs: tuple[jax.P, ...], operands: list[Any], after: list[jax.Array]) -> list[jax.Array]:
    """Only the first leaf has the shared operands, and the others have None."""
    program = job.program

    def filled(operands: list[Any]) -> list[Any]:
        return [operands[i % len(program.inputs)] if x is None else x for i, x in enumerate(operands)]

    @jax.custom_batching.custom_vmap
    def batchable(operands: list[Any], after: list[jax.Array]) -> list[jax.Array]:
        return _run(job, specs, filled(operands), after)

    @batchable.def_vmap
    def on_batch(size: int, flags: list[Any], operands: list[Any], after: list[jax.Array]) -> Any:
        if not any(flags[0]):  # Only something that the kernel waits for has the batch.
            return batchable(operands, after), [False] * len(specs)
        return _run_batch(job, specs, filled(operands), filled(flags[0]), size, after), [True] * len(specs)

    in_kernel = jax.custom_jvp(lambda operands, after: batchable(operands, after))

    def derivative(primals: Any, tangents: Any) -> Any:
        # Only what varies is differentiated. A tangent of zeros would turn to NaN at the root of a zero moment.
        varying = {i: t for i, t in enumerate(tangents[0]) if not isinstance(t, SymbolicZero | None)}

        def in_xla(operands: list[Any]) -> list[jax.Array]:
            return [
                x for leaf in without_rows(xla.run, _unrounded(program), job.leaves(filled(operands))) for x in leaf
            ]

        def of(changed: dict[int, jax.Array]) -> list[jax.Array]:
            return without_explicit_axes(in_xla, [changed.get(i, x) for i, x in enumerate(primals[0])], specs)

        return in_kernel(*primals), jax.jvp(of, [{i: primals[0][i] for i in varying}], [varying])[1]

    in_kernel.defjvp(derivative, symbolic_zeros=True)
    return in_kernel(operands, after)


def _run(job: Job, specs: Sequence[jax.P], operands: list[jax.Array], after: list[jax.Array]) -> list[jax.Array]:
    program, leaves, mesh = job.program, job.leaves(operands), mesh_of(operands)

    def on_one_device(operands: list[jax.Array]) -> list[jax.Array]:
        return [x for leaf in run_on_one_device(program, job.leaves(operands), job.implementation, after) for x in leaf]

    if not may_be_split(operands):
        return without_explicit_axes(on_one_device, operands, specs)
    operands = [x.reshape(port.shape(layout)) for layout, arrays in leaves for port, x in zip(program.inputs, arrays)]
    if not mesh.empty and mesh.are_all_axes_explicit:
        return _explicit.run(job, mesh, operands, specs)
    return without_explicit_axes(functools.partial(_auto.run, job), operands, specs)


def _run_batch(
    job: Job, specs: Sequence[jax.P], operands: list[jax.Array], flags: list[bool], size: int, after: list[jax.Array]
) -> list[jax.Array]:
    batched = {i: x for i, x in enumerate(operands) if flags[i]}
    if job.program.rowwise:  # Its groups of rows would run from one member into the next.
        return lax.map(lambda own: _launch(job, specs, [own.get(i, x) for i, x in enumerate(operands)], after), batched)
    spec = max((jax.typeof(x).sharding.spec[0] for x in batched.values()), key=bool)
    job, operands = as_rows(job, operands, flags, size, spec)
    return _launch(job, [jax.P(spec, *own) for own in specs], operands, after)


def _unrounded(program: Program) -> Program:
    """The program whose derivative stands for this one's."""
    ops = [op._replace(args=(*op.args[::2], op.args[2])) if op.value == STRAIGHT_THROUGH else op for op in program.ops]
    return dataclasses.replace(program, ops=tuple(ops))
