"""How one block of a moment is stored, in plain jnp. Formats know no optimizer and no device."""

from .base import Format
from .catalog import EXACT, FORMATS, choose
from .codec import Codec
from .dither import dither, round_to

__all__ = ["EXACT", "FORMATS", "Codec", "Format", "choose", "dither", "round_to"]
