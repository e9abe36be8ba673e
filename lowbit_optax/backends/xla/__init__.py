"""The back end that runs anywhere: a block program as ordinary JAX operations."""

from ._chunks import run_in_chunks
from ._run import run, run_blocks

__all__ = ["run", "run_blocks", "run_in_chunks"]
