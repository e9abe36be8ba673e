"""Checks that Pallas can serve, and hands it the work. Each function returns what `xla.run` does."""

import functools
from collections.abc import Sequence

import jax
from jax.extend.backend import get_default_device

from ..backends import tiles
from ..blocks import Leaf, Program, UnsupportedError

_OLDEST_JAX = (0, 11, 2)


def run(program: Program, leaves: Sequence[Leaf]) -> list[list[jax.Array]]:
    """With Mosaic GPU, which compiles for the default device, or for Hopper if that is no GPU."""
    check_support()
    from . import _mosaic

    return tiles.run(program, leaves, functools.partial(_mosaic.launch, capability=tiles.capability("9.0")))


def check_support() -> None:
    """Raises UnsupportedError if this jax or the default device is too old for Mosaic GPU."""
    _check_jax()
    if tiles.capability("9.0") < 80:
        raise UnsupportedError(
            f"Mosaic GPU needs an Ampere card or later, not {get_default_device().device_kind}. "
            "Try implementation='triton'."
        )


def interpret(program: Program, leaves: Sequence[Leaf]) -> list[list[jax.Array]]:
    """With the Mosaic GPU kernel in Pallas's interpreter, on the CPU. It is slow."""
    _check_jax()
    from . import _mosaic

    return tiles.run(program, leaves, tiles.on_host(_mosaic.interpret))


def run_tpu(program: Program, leaves: Sequence[Leaf], interpret: bool = False) -> list[list[jax.Array]]:
    """With the TPU kernel, or with that in Pallas's interpreter."""
    _check_jax()
    from . import _tpu

    return [_tpu.run(program, leaf, interpret) for leaf in leaves]


def _check_jax() -> None:
    if jax.__version_info__ < _OLDEST_JAX:
        raise UnsupportedError(
            f"The Pallas kernels need jax {'.'.join(map(str, _OLDEST_JAX))} or later, on Python 3.12 or later. "
            f"This is jax {jax.__version__}: upgrade it, or pass implementation='xla'."
        )
