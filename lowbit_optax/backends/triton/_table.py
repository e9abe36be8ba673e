"""Launches a kernel that reads a table, with Triton's own runtime and without JAX."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..tiles import THREADS, Grid, TableKernel
from ._function import interpreted, jitted
from ._source import INTERPRETER, source

# Takes a grid, the table as a torch tensor, and the position of the grid's index in it.
Launcher = Callable[[Grid, Any, int], None]


def launcher(kernel: TableKernel) -> Launcher:
    """For the current device. Each launch goes on the stream that is current then."""
    import triton

    target = triton.runtime.driver.active.get_current_target()
    function, options = jitted(source(kernel, target.arch)), _options(target)
    return lambda grid, table, index: function[(grid.tiles,)](table, index, grid.shift, **options)


def interpreter(kernel: TableKernel) -> Launcher:
    """For addresses on the CPU. It is slow."""
    function = interpreted(source(kernel, INTERPRETER))

    def launch(grid: Grid, table: Any, index: int) -> None:
        with np.errstate(all="ignore"):
            function[(grid.tiles,)](table, index, grid.shift)

    return launch


def compiled(kernel: TableKernel, architecture: int | str) -> Any:
    """For a card that need not be present: a compute capability such as 90, or an AMD name such as "gfx942"."""
    import triton
    from triton.backends.compiler import GPUTarget

    target = (
        GPUTarget("cuda", architecture, 32) if isinstance(architecture, int) else GPUTarget("hip", architecture, 64)
    )
    types = {"table": "*i64", "index": "i32", "shift": "i32"}
    function = triton.compiler.ASTSource(jitted(source(kernel, architecture)), types)
    return triton.compile(function, target, _options(target))


def _options(target: Any) -> dict[str, Any]:
    return {"num_warps": THREADS // target.warp_size, "enable_fp_fusion": True}
