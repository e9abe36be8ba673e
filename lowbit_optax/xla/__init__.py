"""The back end that runs anywhere: a block program as ordinary JAX operations."""

from ._run import run, run_blocks

__all__ = ["run", "run_blocks"]
