"""Keeps JAX off the GPUs, whose memory is torch's.

JAX opens all of its devices at once, and takes memory on each. So if it has opened none while torch uses a GPU, it is
opened with the CPU alone for as long as it is needed, and then closed. The program's own use of JAX finds it as new.
"""

import contextlib
import threading
from collections.abc import Iterator

import jax
import torch
from jax.extend.backend import backends, clear_backends

_lock = threading.RLock()
_depth = 0
_is_borrowed = False


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Runs JAX on the CPU. No array of JAX's may outlast it, but as a tensor."""
    global _is_borrowed
    with together():
        if not _is_borrowed and torch.cuda.is_initialized() and not _opens(""):
            _is_borrowed = _opens("cpu")
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            yield


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Lets the uses of `on_host` within it share one opening of JAX, and so what that has compiled."""
    global _depth
    with _lock:
        _depth += 1
        try:
            yield
        finally:
            _depth -= 1
            if not _depth:
                _close()


def open_for_good() -> None:
    """Opens JAX as it would open itself, for steps that run in it."""
    with _lock:
        _close()
        backends()


def _close() -> None:
    global _is_borrowed
    if _is_borrowed:
        _is_borrowed = False
        clear_backends()


def _opens(platform: str) -> bool:
    """Whether JAX is open after it has been offered just this platform, or none."""
    chosen = jax.config.jax_platforms  # type: ignore[attr-defined]
    jax.config.update("jax_platforms", platform or "none")
    try:
        return bool(backends())
    except RuntimeError:
        return False
    finally:
        jax.config.update("jax_platforms", chosen)
