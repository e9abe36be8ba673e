"""How one block of a moment is stored, in plain jnp. Formats know no optimizer and no device."""

from lowbit_optax.formats.base import Format
from lowbit_optax.formats.catalog import EXACT, FORMATS, choose
from lowbit_optax.formats.codec import Codec
from lowbit_optax.formats.dither import dither, round_to

__all__ = ["EXACT", "FORMATS", "Codec", "Format", "choose", "dither", "round_to"]
