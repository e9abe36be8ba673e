"""The CPU back end: a block program compiled by LLVM and called through XLA's FFI."""

from ._run import ADDRESS, ARGUMENT, RESULT, prepare, run

__all__ = ["ADDRESS", "ARGUMENT", "RESULT", "prepare", "run"]
