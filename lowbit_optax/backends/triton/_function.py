"""Makes Triton's functions from a kernel's source."""

import functools
import hashlib
import linecache
from collections.abc import Callable
from typing import Any

from ._source import NAME


@functools.cache
def jitted(text: str) -> Any:
    import triton

    # Left alone, Triton compiles again for an integer that is 1 or a multiple of 16.
    return triton.jit(_function(text), do_not_specialize=["index", "shift"])


@functools.cache
def interpreted(text: str) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(_function(text))


def _function(text: str) -> Callable[..., None]:
    import triton.language as tl

    # Triton reads a function's source through `inspect`, which looks in linecache.
    filename = f"<{NAME} {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(text, filename, "exec"), namespace)
    return namespace[NAME]
