"""The CPU back end: a block program compiled by LLVM and called through XLA's FFI."""

from ._by_address import Launches
from ._ordering import is_computed, waits
from ._run import ADDRESS, ARGUMENT, RESULT, WORD, prepare, run

__all__ = ["ADDRESS", "ARGUMENT", "RESULT", "WORD", "Launches", "is_computed", "prepare", "run", "waits"]
