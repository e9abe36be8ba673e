"""What the GPU back ends share: a block program and its leaves as one kernel, with addresses and masks."""

from ._host import on_host
from ._kernel import THREADS, Access, Buffer, Kernel, Tile
from ._run import run

__all__ = ["THREADS", "Access", "Buffer", "Kernel", "Tile", "on_host", "run"]
