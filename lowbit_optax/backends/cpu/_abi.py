"""The version and struct layouts of XLA's FFI, read from the header that jaxlib ships."""

import ctypes
import functools
import pathlib
import re
from typing import Any

import jax

from ...blocks import UnsupportedError

_MAJOR = 0


@functools.cache
def _header() -> str:
    path = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    if not path.exists():
        raise UnsupportedError(f"The CPU kernel needs jaxlib's FFI header, and {path} is missing.")
    text = re.sub(r"//.*", "", path.read_text(encoding="utf-8"))
    return re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\);", r"void* \1;", text)


def version() -> tuple[int, int]:
    major, minor = (int(_find(rf"#define XLA_FFI_API_{part} (\d+)")) for part in ("MAJOR", "MINOR"))
    if major != _MAJOR:
        raise UnsupportedError(f"The CPU kernel knows version {_MAJOR} of XLA's FFI, and this jaxlib has {major}.")
    return major, minor


def offset(path: str) -> int:
    """The offset in bytes of a field such as "CallFrame.args.size"."""
    name, *fields = path.split(".")
    struct, total = _type(f"XLA_FFI_{name}"), 0
    for field in fields:
        if not hasattr(struct, field):
            raise UnsupportedError(f"The CPU kernel needs {path} of XLA's FFI, which this jaxlib lacks.")
        total += getattr(struct, field).offset
        struct = dict(struct._fields_)[field]
    return total


def size(name: str) -> int:
    return ctypes.sizeof(_type(f"XLA_FFI_{name}"))


@functools.cache
def _type(name: str) -> Any:
    if name.endswith("*") or name in ("size_t", "int64_t"):
        return ctypes.c_int64
    if name in ("int", "int32_t", "uint32_t") or re.search(rf"enum {{[^}}]*}} {name};|uint32_t {name};", _header()):
        return ctypes.c_int32
    fields = re.findall(r"([\w*]+) (\w+);", _find(rf"struct {name} {{([^}}]*)}}"))
    return type(name, (ctypes.Structure,), {"_fields_": [(field, _type(kind)) for kind, field in fields]})


def _find(pattern: str) -> str:
    match = re.search(pattern, _header())
    if match is None:
        raise UnsupportedError(f"The CPU kernel cannot read this jaxlib's FFI header: nothing matches {pattern!r}.")
    return match[1]
