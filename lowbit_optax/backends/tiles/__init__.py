"""What the GPU back ends share: a block program and its leaves as one kernel, with addresses and masks."""

from ._host import on_host
from ._instructions import Instruction, can_prefetch, capability, instruction, prefetches
from ._kernel import THREADS, Access, Buffer, Edges, Kernel, Tile
from ._lower import MAX_BLOCK, choose_tile
from ._run import run
from ._table import FIRST_PORT, Grid, TableKernel, column_ports, fresh_outputs, output_columns, table_kernel

__all__ = [
    "FIRST_PORT",
    "MAX_BLOCK",
    "THREADS",
    "Access",
    "Buffer",
    "Edges",
    "Grid",
    "Instruction",
    "Kernel",
    "TableKernel",
    "Tile",
    "can_prefetch",
    "capability",
    "choose_tile",
    "column_ports",
    "fresh_outputs",
    "instruction",
    "on_host",
    "output_columns",
    "prefetches",
    "run",
    "table_kernel",
]
