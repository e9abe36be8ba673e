"""The Triton back end, under JAX or on bare addresses. Triton is imported only when it is used."""

from ._run import interpret, run
from ._table import Launcher, compiled, interpreter, launcher

__all__ = ["Launcher", "compiled", "interpret", "interpreter", "launcher", "run"]
