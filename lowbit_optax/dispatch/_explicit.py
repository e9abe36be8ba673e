"""Runs a launch on a mesh whose axes are all Explicit, where the arrays' types say how they are split."""

import functools
from collections.abc import Sequence

import jax
from jax.sharding import AbstractMesh

from ._job import Job
from ._local import run_shards
from ._platforms import regroup
from ._routes import find_route
from .splits import spec_of, split_of, ways_of


def run(job: Job, mesh: AbstractMesh, operands: Sequence[jax.Array], wanted: Sequence[jax.P]) -> list[jax.Array]:
    """The outputs, split as `wanted`."""
    program, ways = job.program, ways_of(mesh.shape)
    routes = []
    for (layout, arrays), results in zip(job.leaves(operands), regroup(wanted, len(job.layouts))):
        specs = [*(jax.typeof(x).sharding.spec for x in arrays), *results]
        found = [split_of(spec, len(layout.shape)) for spec in specs]
        routes.append(find_route(program, layout, found, ways))
    in_specs = tuple(spec_of(split) for route in routes for split in route.ports[: len(program.inputs)])
    out_specs = [spec_of(split) for route in routes for split in route.ports[len(program.inputs) :]]
    with jax.sharding.use_abstract_mesh(mesh):
        on_shards = functools.partial(run_shards, job, routes, ways)
        mapped = jax.shard_map(on_shards, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        return jax.sharding.reshard(mapped(*jax.sharding.reshard(tuple(operands), in_specs)), list(wanted))
