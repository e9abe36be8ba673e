"""The back end that runs anywhere: a block program as ordinary JAX operations."""

from ._chunks import may_gather_much, run_in_chunks, run_split
from ._run import run, run_blocks

__all__ = ["may_gather_much", "run", "run_blocks", "run_in_chunks", "run_split"]
