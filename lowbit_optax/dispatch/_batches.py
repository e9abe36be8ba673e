"""Under `vmap`, a batch axis is only more rows."""

from collections.abc import Sequence

import jax
from jax import lax

from ..blocks import Kind, block_starts
from ._job import Job
from ._platforms import regroup


def as_rows(
    job: Job, operands: Sequence[jax.Array], batched: Sequence[bool], size: int, spec: object
) -> tuple[Job, list[jax.Array]]:
    """One job, and its operands, that gives what each member of a batch would get alone.

    `batched` says which operands have the batch as a first axis. `size` is its length, and `spec` its entry in a spec.
    """
    ports = job.program.inputs
    differing = {i % len(ports) for i, flag in enumerate(batched) if flag and ports[i % len(ports)].kind == Kind.SCALAR}
    program = job.program.given_per_block(differing)

    def stacked(array: jax.Array, is_batched: bool, own: tuple[int, ...], shape: tuple[int, ...]) -> jax.Array:
        array = array.reshape((size, *own) if is_batched else own)
        axes = range(array.ndim) if is_batched else range(1, array.ndim + 1)
        sharding = jax.typeof(array).sharding
        sharding = sharding.update(spec=jax.P(spec, *(sharding.spec[1:] if is_batched else sharding.spec)))
        return lax.broadcast_in_dim(
            array, (size, *shape), axes, out_sharding=sharding if spec and not sharding.mesh.empty else None
        )

    rows = []
    for (layout, arrays), flags in zip(job.leaves(operands), regroup(batched, len(job.layouts))):
        rows += [
            x if new.kind == Kind.SCALAR else stacked(x, flag, old.shape(layout), new.shape(layout))
            for old, new, x, flag in zip(ports, program.inputs, arrays, flags)
        ]
        if program.positional:
            rows.append(stacked(block_starts(layout), False, layout.scales_shape, layout.scales_shape))
    layouts = tuple(layout._replace(shape=(size, *layout.shape)) for layout in job.layouts)
    program = program.given_starts() if program.positional else program
    return Job(program, layouts, job.implementation, size * job.weights), rows
