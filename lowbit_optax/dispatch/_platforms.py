"""Picks the back end for a launch, once the platform that it is being lowered for is known."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import jax
from jax.extend.backend import get_default_device
from jax.extend.core import Primitive
from jax.interpreters import mlir

from .. import pallas
from ..backends import cpu, triton, xla
from ..blocks import BackEnd, Layout, Leaf, Program, UnsupportedError, without_rows

Implementation = Literal["xla", "cpu", "pallas", "triton"]
T = TypeVar("T")

_XLA, _CPU_XLA = xla.run_in_chunks, functools.partial(xla.run_in_chunks, on_cpu=True)
# By platform, the back end for each `implementation`. The key None is any other platform, and the default choice.
_BACK_ENDS: Mapping[str | None, Mapping[str | None, BackEnd]] = {
    "cpu": {None: cpu.run, "xla": _CPU_XLA, "cpu": cpu.run, "pallas": pallas.interpret, "triton": triton.interpret},
    "cuda": {None: pallas.run_checked, "xla": _XLA, "pallas": pallas.run, "triton": triton.run},
    "tpu": {None: _XLA, "xla": _XLA, "pallas": pallas.run_tpu},
    None: {None: _XLA, "xla": _XLA},
}

_run_p = Primitive("lowbit_optax_kernel")
_run_p.multiple_results = True


def run_on_one_device(
    program: Program, leaves: Sequence[Leaf], implementation: str | None, after: Sequence[jax.Array] = ()
) -> list[list[jax.Array]]:
    """Returns each leaf's outputs, in the shapes that the ports name.

    Only the CPU kernel waits for `after`. The other compilers find a good order by themselves.
    """
    layouts = tuple(program.cut(leaf.layout) for leaf in leaves)
    operands = [x for leaf in leaves for x in leaf.operands]
    outputs = _run_p.bind(*operands, *after, program=program, layouts=layouts, implementation=implementation)
    return regroup(outputs, len(leaves))


def regroup(items: Sequence[T], groups: int) -> list[list[T]]:
    """A flat list as `groups` lists of one length."""
    length = len(items) // groups
    return [list(items[i * length : (i + 1) * length]) for i in range(groups)]


def is_plain_xla(platform: str | None, implementation: str | None) -> bool:
    """Whether this choice needs no kernel."""
    return _BACK_ENDS.get(platform, _BACK_ENDS[None]).get(implementation) in (_XLA, _CPU_XLA)


def _choose(platform: str | None, implementation: str | None, after: Sequence[jax.Array] = ()) -> BackEnd:
    back_end = _BACK_ENDS[platform].get(implementation)
    if back_end is None:
        raise UnsupportedError(f"implementation={implementation!r} cannot run on {platform or 'this platform'}.")
    if back_end is cpu.run:
        return functools.partial(cpu.run, after=after)
    return functools.partial(without_rows, back_end)


def _lower(
    platform: str | None, *operands: jax.Array, program: Program, layouts: Sequence[Layout], implementation: str | None
) -> list[jax.Array]:
    count = len(layouts) * len(program.inputs)
    leaves = list(map(Leaf, layouts, regroup(operands[:count], len(layouts))))
    try:
        outputs = _choose(platform, implementation, operands[count:])(program, leaves)
    except UnsupportedError as error:
        if implementation is not None:
            raise
        warnings.warn(f"{error} lowbit_optax is using plain XLA, which is slower.", stacklevel=1)
        outputs = _choose(platform, "xla")(program, leaves)
    return [x for leaf in outputs for x in leaf]


@_run_p.def_abstract_eval
def output_types(*operands: Any, program: Program, layouts: Sequence[Layout], **_: object) -> list[Any]:
    read = operands[: len(layouts) * len(program.inputs)]
    kind = jax.sharding.ManualAxisType(varying=frozenset().union(*(x.manual_axis_type.varying for x in read)))
    sharding = operands[0].sharding.update(spec=jax.P()) if operands[0].sharding.mesh.manual_axes else None
    return [
        jax.core.ShapedArray(port.shape(layout), port.dtype, sharding=sharding, manual_axis_type=kind)
        for layout in layouts
        for port in program.outputs
    ]


def lower_bare(function: Callable[..., Any], ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    """Lowers `function` on arrays whose types have lost their mesh, which has done its work by now."""
    avals = [jax.core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_in]  # type: ignore[attr-defined]
    return mlir.lower_fun(function)(ctx.replace(avals_in=avals), *operands, **params)


def _lower_for(platform: str | None, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    return lower_bare(functools.partial(_lower, platform), ctx, *operands, **params)


def _lower_for_cpu(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    # The interpreters are Python callbacks, and one of those crashes XLA under custom_partitioning.
    manual_axes = getattr(ctx.module_context.axis_context, "manual_axes", ())
    if params["implementation"] in ("pallas", "triton") and manual_axes:
        raise UnsupportedError(
            f"On the CPU implementation={params['implementation']!r} is interpreted, which works on one device only."
        )
    if ctx.module_context.lowering_parameters.for_export:  # The CPU kernel is machine code in this process.
        params["implementation"] = params["implementation"] or "xla"
    return _lower_for("cpu", ctx, *operands, **params)


def _lower_for_cuda(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    # Kernels are built for the default device, and Mosaic GPU aborts if that is not the card being compiled for.
    client, device = ctx.module_context.backend, get_default_device()
    if client and client.platform == "gpu" and device.client is not client:
        device = (client.local_devices() or client.devices())[0]  # A described machine has no local ones.
    with jax.default_device(device):
        return _lower_for("cuda", ctx, *operands, **params)


mlir.register_lowering(_run_p, _lower_for_cpu, platform="cpu")
mlir.register_lowering(_run_p, _lower_for_cuda, platform="cuda")
for _platform in ("tpu", None):
    mlir.register_lowering(_run_p, functools.partial(_lower_for, _platform), platform=_platform)
