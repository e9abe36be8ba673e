"""The Triton back end, for NVIDIA cards that Mosaic GPU does not serve. Triton is imported only when it is used."""

from ._run import interpret, run

__all__ = ["interpret", "run"]
