"""Picks the back end for a launch, once the platform that it is being lowered for is known."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from . import cpu, xla
from .blocks import Layout, Leaf, Program, UnsupportedError

IMPLEMENTATIONS = ("xla", "cpu", "pallas", "triton")

_run_p = Primitive("lowbit_optax_kernel")
_run_p.multiple_results = True


def run(program: Program, leaves: Sequence[Leaf], implementation: str | None) -> list[list[jax.Array]]:
    """Runs the leaves on one device. Returns each one's outputs, in the shapes that the ports name."""
    layouts = tuple(leaf.layout for leaf in leaves)
    if not program.blockwise:  # One long row has the fewest short blocks.
        layouts = tuple(layout._replace(axes=len(layout.shape)) for layout in layouts)
    operands = [x for leaf in leaves for x in leaf.operands]
    outputs = _run_p.bind(*operands, program=program, layouts=layouts, implementation=implementation)
    return regroup(outputs, len(leaves))


def regroup(items: Sequence[Any], groups: int) -> list[list[Any]]:
    """A flat list as `groups` lists of one length."""
    length = len(items) // groups
    return [list(items[i * length : (i + 1) * length]) for i in range(groups)]


def _choose(platform: str | None, implementation: str | None) -> Callable[..., list[list[jax.Array]]]:
    if implementation == "xla" or (implementation is None and platform != "cpu"):
        return xla.run
    if implementation in (None, "cpu") and platform == "cpu":
        return cpu.run
    raise UnsupportedError(f"implementation={implementation!r} cannot run on {platform or 'this platform'}.")


def _lower(
    platform: str | None, *operands: jax.Array, program: Program, layouts: Sequence[Layout], implementation: str | None
) -> list[jax.Array]:
    leaves = list(map(Leaf, layouts, regroup(operands, len(layouts))))
    try:
        outputs = _choose(platform, implementation)(program, leaves)
    except UnsupportedError as error:
        if implementation is not None:
            raise
        warnings.warn(f"{error} lowbit_optax is using plain XLA, which is slower.", stacklevel=1)
        outputs = xla.run(program, leaves)
    return [x for leaf in outputs for x in leaf]


@_run_p.def_abstract_eval
def _types(*operands: Any, program: Program, layouts: Sequence[Layout], implementation: str | None) -> list[Any]:
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in operands))
    kind = jax.sharding.ManualAxisType(varying=varying)
    return [
        jax.typeof(jax.ShapeDtypeStruct(port.shape(layout), port.dtype)).update(
            sharding=operands[0].sharding.update(spec=jax.P()), manual_axis_type=kind
        )
        for layout in layouts
        for port in program.outputs
    ]


for _platform in ("cpu", "cuda", "tpu", None):
    mlir.register_lowering(_run_p, mlir.lower_fun(functools.partial(_lower, _platform)), platform=_platform)
