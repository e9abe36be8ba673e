"""Runs a launch on arrays that XLA will split as it compiles. A bare kernel call would gather them on every device."""

import dataclasses
import functools
import hashlib
import pathlib
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding

from ..backends import cpu, xla
from ..blocks import Layout, UnsupportedError
from ._factors import on_one_mesh
from ._job import Job
from ._local import run_shards
from ._platforms import is_plain_xla, lower_bare, output_types, regroup, run_on_one_device
from ._propagation import sharding_rule
from ._routes import find_route
from .splits import spec_of, ways_of

_CACHE_FLAG = "jax_remove_custom_partitioning_ptr_from_cache_key"
_split_p = Primitive("lowbit_optax_split_kernel")
_split_p.multiple_results = True


@_split_p.def_abstract_eval
def _types(*operands: Any, job: Job) -> list[Any]:
    """Each output keeps its input's mesh, which is the one that `jit` will return it on."""
    types = output_types(*operands, program=job.program, layouts=job.layouts)
    if jax.sharding.get_abstract_mesh().manual_axes:
        return types
    sources = [leaf[i] for leaf in regroup(operands, len(job.layouts)) for i in job.program.likes]
    return [x.update(sharding=NamedSharding(like.sharding.mesh, jax.P())) for x, like in zip(types, sources)]


def run(job: Job, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """The outputs. How to get them is decided once the platform and the number of devices are known."""
    return _split_p.bind(*operands, job=job)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, job: Job) -> Any:
    module: Any = ctx.module_context
    mesh = jax.sharding.get_abstract_mesh()
    count = ways_of(mesh.shape)(mesh.auto_axes) if mesh.manual_axes else module.axis_context.num_devices
    if count == 1 or (mesh.manual_axes and job.implementation not in (None, "xla")):
        return lower_bare(functools.partial(_whole, job), ctx, *operands)
    devices = tuple(module.backend.devices()[:count]) if module.backend else ()
    # A partitioner is a callback into this process, needs devices, and cannot nest in a shard_map.
    can_partition = len(devices) == count and not (mesh.manual_axes or module.lowering_parameters.for_export)
    implementation = job.implementation or (None if can_partition else "xla")
    is_plain = all(is_plain_xla(platform, implementation) for platform in module.platforms)
    if is_plain and not (can_partition and any(xla.may_gather_much(job.program, x, count) for x in job.layouts)):
        return lower_bare(functools.partial(_in_xla, job, count, "cpu" in module.platforms), ctx, *operands)
    if not can_partition:
        raise UnsupportedError(
            f"On Auto mesh axes, implementation={implementation!r} cannot be exported, or lowered without devices. "
            "Pass implementation='xla', or use Explicit axes."
        )
    if jax.config.values[_CACHE_FLAG] and "cpu" in module.platforms and not is_plain:
        _register_cpu_kernels(job)
    # If JAX saw custom_partitioning in the trace it would allow only one mesh in the program, and scales may need a
    # second. So it is bound only now, and given devices, of which only the number matters.
    axis_context = dataclasses.replace(module.axis_context, device_assignment=devices, abstract_mesh=None)
    module.add_keepalive(callbacks := _Callbacks())
    ctx = ctx.replace(module_context=module.replace(axis_context=axis_context, keepalives=callbacks))
    return lower_bare(functools.partial(_partitioned, job, devices), ctx, *operands)


class _Callbacks(list[object]):
    """What must live until XLA has compiled. A serialized executable has no more use for it, and could not hold it."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return list, ()


mlir.register_lowering(_split_p, _lower)


def _whole(job: Job, *operands: jax.Array) -> list[jax.Array]:
    return [x for leaf in run_on_one_device(job.program, job.leaves(operands), job.implementation) for x in leaf]


def _in_xla(job: Job, devices: int, on_cpu: bool, *operands: jax.Array) -> list[jax.Array]:
    return [x for leaf in xla.run_split(job.program, job.leaves(operands), devices, on_cpu=on_cpu) for x in leaf]


def _partitioned(job: Job, devices: tuple[jax.Device, ...], *operands: jax.Array) -> list[jax.Array]:
    rule, hints = sharding_rule(job)
    call = custom_partitioning(lambda *arrays: _whole(job, *arrays[: len(operands)]))
    call.def_partition(functools.partial(_partition, job, devices), decode_shardings=False, sharding_rule=rule)
    # With the callback's address left out of the compilation cache's key, only this tells two kernels apart.
    with set_xla_metadata(lowbit_optax=hashlib.sha256(repr(job).encode() + _source_digest()).hexdigest()):
        return call(*operands, *(operands[i] for i in hints))


def _partition(
    job: Job,
    devices: tuple[jax.Device, ...],
    _: object,
    operands: Sequence[jax.ShapeDtypeStruct],
    results: Sequence[jax.ShapeDtypeStruct],
) -> tuple[Any, ...]:
    program, leaves = job.program, len(job.layouts)
    count = leaves * len(program.inputs)
    mesh, found = on_one_mesh(devices, [*operands[:count], *results])
    ways = ways_of(mesh.shape)
    routes = [
        find_route(program, layout, inputs + outputs, ways)
        for layout, inputs, outputs in zip(job.layouts, regroup(found[:count], leaves), regroup(found[count:], leaves))
    ]
    shardings = [[NamedSharding(mesh, spec_of(split)) for split in route.ports] for route in routes]
    inputs = [sharding for leaf in shardings for sharding in leaf[: len(program.inputs)]]
    outputs = [sharding for leaf in shardings for sharding in leaf[len(program.inputs) :]]

    def on_shards(*arrays: jax.Array) -> list[jax.Array]:
        # This is traced while compiling, under the caller's mesh. Explicit axes would put constraints in it.
        context = jax.sharding.get_abstract_mesh()
        context = context.update_axis_types(dict.fromkeys(context.explicit_axes, AxisType.Auto))
        with jax.sharding.use_abstract_mesh(context):
            return run_shards(job, routes, ways, *arrays[:count])

    return mesh, on_shards, outputs, (*inputs, *(hint.sharding for hint in operands[count:]))


def _register_cpu_kernels(job: Job) -> None:
    """A program that comes from the compilation cache is not partitioned again, but calls what that registered."""
    program = job.program.given_starts() if job.program.positional else job.program
    for length in (program.block, 1):
        cpu.prepare(program, [Layout((length,), 1, program.block)], [[]])


@functools.cache
def _source_digest() -> bytes:
    files = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()
