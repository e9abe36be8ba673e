"""Other libraries' files."""

from ._files import load, plain
from ._read import has_codes, read

__all__ = ["has_codes", "load", "plain", "read"]
