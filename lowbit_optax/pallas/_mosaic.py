"""A kernel as a Mosaic GPU kernel."""

# mypy may be reading a jax that is too old for this back end.
# mypy: disable-error-code="attr-defined, call-arg"

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..backends.tiles import Kernel, Tile, can_prefetch, instruction
from ..blocks import REDUCTIONS, Kind, Op, apply
from . import _ptx
from ._spans import Spans


@functools.partial(jax.jit, static_argnames=("kernel", "capability"))
def launch(kernel: Kernel, operands: Sequence[jax.Array], capability: int | None) -> list[jax.Array]:
    """Runs the kernel on flat arrays, on a card of this compute capability or, with None, in Pallas's interpreter."""
    buffers: list[Any] = [jax.new_ref(x) if i in kernel.results else x for i, x in enumerate(operands)]
    buffers += plgpu.kernel(
        functools.partial(_body, kernel, capability),
        out_type=[buffer.type for buffer in kernel.buffers[kernel.operands :]],
        grid=(kernel.tiles,),
        grid_names=("tile",),
        kernel_name="lowbit_optax",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if capability is None else None,
    )(*buffers)
    return [jax.freeze(buffers[i]) if i < kernel.operands else buffers[i] for i in kernel.results]


def interpret(kernel: Kernel, operands: Sequence[Any]) -> list[np.ndarray]:
    """Runs the kernel now, on the CPU."""
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.device_get(launch(kernel, operands, None))


def _body(kernel: Kernel, capability: int | None, *refs: Any) -> None:
    tile, interpret = kernel.tile, capability is None
    shapes = {Kind.BLOCK: (tile.blocks,), Kind.ELEMENT: (tile.blocks, tile.width)}
    layouts = {Kind.BLOCK: _layout(tile).reduce(1), Kind.ELEMENT: _layout(tile)}

    def iota(kind: Kind) -> jax.Array:
        return plgpu.broadcasted_iota(np.uint32, shapes[kind], len(shapes[kind]) - 1, layout=layouts[kind])

    def inline(op: Op, function: Callable[..., Any], buffers: Sequence[int], args: Sequence[int]) -> Any:
        """`function(op, refs, *args)` on one thread's registers."""
        types = [layouts[kernel.ops[i].kind] for i in args]
        arrays = [plgpu.layout_cast(values[i], x) for i, x in zip(args, types)]  # inline_mgpu leaves out constants.
        has_result = op.name not in ("store", "prefetch")
        result = plgpu.ShapeDtypeStruct(shapes[op.kind], op.dtype, layouts[op.kind]) if has_result else None
        decorate = plgpu.inline_mgpu(arg_types=[[_ref_type(op)] * len(buffers), *types], return_type=result)
        return decorate(lambda _, *inside: function(op, *inside))([refs[i] for i in buffers], *arrays)

    def prefetch(op: Op) -> Any:
        loads = [kernel.ops[i] for i in op.args]
        function = functools.partial(_ptx.prefetch, loads, kernel.prefetching(op.value))
        buffers = [load.value.buffers[0] for load in loads]
        return inline(op, function, buffers, [i for load in loads for i in load.args])

    number = lax.axis_index("tile")
    spans = Spans(kernel, refs, number)
    values: list[Any] = []
    value: Any
    for op in kernel.ops:
        args = [values[i] for i in op.args]
        if op.name == "const":
            value = jnp.full(shapes[op.kind], np.asarray(op.constant))
        elif op.name == "block":
            value = iota(op.kind) + number.astype(np.uint32) * np.uint32(tile.blocks)
        elif op.name == "lane":
            value = iota(op.kind)
        elif op.name == "widen":
            value = plgpu.layout_cast(args[0], layouts[Kind.BLOCK])
            value = plgpu.layout_cast(lax.broadcast_in_dim(value, shapes[op.kind], (0,)), layouts[op.kind])
        elif op.name in REDUCTIONS:
            value = getattr(lax, op.name)(plgpu.layout_cast(args[0], layouts[Kind.ELEMENT]), (1,))
        elif op.name in ("load", "store"):
            value = (
                spans.access(op, *args) if interpret else inline(op, getattr(_ptx, op.name), op.value.buffers, op.args)
            )
        elif op.name == "prefetch":
            value = prefetch(op) if capability and can_prefetch(capability) else None
        elif op.name == "barrier":
            value = None if interpret else plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()
        elif capability and (ptx := instruction(op, [kernel.ops[i] for i in op.args], tile, capability)):
            value = inline(op, functools.partial(_ptx.compute, ptx), (), op.args)
        elif op.name == "clamp":
            value = lax.min(lax.max(args[0], -args[1]), args[1])
        elif op.name == "byte_plus":
            value = args[0].astype(op.dtype) + op.value
        elif op.name == "with_neighbours":
            value = args[0].astype(op.dtype)
        elif op.name == "finite_if":
            value = jnp.where((jnp.abs(args[0]) < np.inf) & (args[1] > args[2]), args[0], np.float32(0))
        elif op.name == "high_half":
            value = lax.bitcast_convert_type((args[0] >> 16).astype(np.uint16), op.dtype)
        else:
            value = apply(op, args)
        values.append(value)
    spans.write_back()


def _ref_type(op: Op) -> Any:
    """Where jax can be told that an access only reads, it refuses any other on an operand that is no result."""
    return plgpu.RefType(write=op.name == "store") if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def _layout(tile: Tile) -> Any:
    """Each warp takes some whole blocks, and each thread one vector after another of one block."""
    columns = tile.lanes * tile.vector
    tiling = plgpu.Tiling(((tile.blocks, columns), (32 // tile.lanes, columns), (tile.vector,)))
    layout = mgpu.TiledLayout(tiling, (-5,), (-3, -2), -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)
