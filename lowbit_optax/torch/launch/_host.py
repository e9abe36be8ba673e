"""Opens JAX for the torch layer: off the GPUs, whose memory is torch's, and never in a child that inherited it.

JAX opens all of its devices at once, and takes memory on each. So if it has opened none while torch uses a GPU, it is
opened with the CPU alone for as long as it is needed, and then closed. The program's own use of JAX finds it as new.
"""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator

import jax
import torch
from jax._src.xla_bridge import backends_are_initialized
from jax.extend.backend import backends, clear_backends

from .._tensors import DOUBLES, Spec

_lock = threading.RLock()
_depth = 0
_is_borrowed = False
_was_open_at_fork = False
_is_inherited = False


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Runs JAX on the CPU. No array of JAX's may outlast it, but as a tensor."""
    global _is_borrowed
    check_process()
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


def precision(specs: Iterable[Spec]) -> contextlib.AbstractContextManager[object]:
    """Lets JAX compute in 64 bits if any of these tensors has them."""
    return jax.enable_x64(True) if any(spec.dtype in DOUBLES for spec in specs) else contextlib.nullcontext()


def check_process() -> None:
    """A fork copies JAX without its threads, and work that is given to them would never end."""
    if _is_inherited:
        raise RuntimeError(
            "This process was forked after its parent had used JAX, as a step of lowbit_optax does, and JAX cannot run "
            "in it. Start it with multiprocessing's 'spawn' or 'forkserver' method, or before the parent's first step."
        )


def open_for(device: torch.device) -> None:
    """Opens JAX for good, as it would open itself, for steps that run in it on this device."""
    check_process()
    with _lock:
        _close()
        if device.type != "cpu":
            torch.cuda.empty_cache()  # XLA needs room to start, and to try out its kernels.
        try:
            jax.local_devices(backend="cpu" if device.type == "cpu" else "gpu")
        except RuntimeError as error:
            raise RuntimeError(
                f"This rule or these options need XLA, so weights on {device} need JAX's plugin for it, "
                f"such as jax[cuda13]. JAX says: {error}"
            ) from None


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


def _before_fork() -> None:
    global _was_open_at_fork
    _was_open_at_fork = backends_are_initialized()  # `_opens` would load the GPU's plugin, which a fork breaks too.


def _in_child() -> None:
    global _is_inherited, _lock
    _is_inherited, _lock = _was_open_at_fork, threading.RLock()


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
