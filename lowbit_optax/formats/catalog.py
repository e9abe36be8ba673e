"""Every format by name, and the choice of one for a moment."""

import dataclasses
import itertools

from .base import Format
from .floats import Float8, Plain
from .logarithmic import Logarithmic
from .ratio import NarrowRatio, Ratio
from .signed import Mean, Signed
from .ternary import Ternary

EXACT = Plain("float32", 32)

FORMATS: dict[str, Format] = {
    fmt.name: fmt
    for fmt in (
        EXACT,
        Plain("bfloat16", 16),
        Float8("fp8", 8),
        Float8("fp8_ratio", 8, relative=True),
        Float8("fp8_positive", 8, signed=False),
        *(Logarithmic(f"log{bits}", bits, levels=2**bits - 1) for bits in (2, 4, 8, 16)),
        *(Signed(f"signed{bits}", bits) for bits in (4, 8, 16)),
        *(Mean(f"mean{bits}", bits) for bits in (8, 16)),
        NarrowRatio("ratio4", 4, levels=15, fine=4),
        Ternary("signed2", 2),
        Ternary("ratio2", 2, relative=True),
        Ratio("ratio8", 8, relative=True),
        Signed("ratio16", 16, relative=True),
    )
}

# An average keeps each step's rounding error for 1 / (1 - decay) steps. Above this decay, 4 bits lose it.
_SLOW = 0.96
_WIDTHS: tuple[int | str, ...] = (2, 4, 8, 16, 32, "fp8", "bfloat16")


def choose(width: int | str, *, signed: bool, decay: float | None, paired: bool, linear: bool = False) -> Format:
    """The format for one moment. A signed one gets at least 4 bits unless it is linear, and at least 8 if it is slow.

    Args:
      width: 2, 4, 8, 16, 32, "fp8" or "bfloat16".
      signed: False for a non-negative moment that ends in a denominator.
      decay: The share of the moment that is left after a step without gradient, or None if it is not known.
      paired: Whether the parameter has a non-negative moment that grows as the square of this one.
      linear: Whether the update is linear in the moment, so that what rounding takes from it can be fed back.
    """
    if width not in _WIDTHS:
        raise ValueError(f"Unknown format {width!r}: use 2, 4, 8, 16, 32, 'fp8' or 'bfloat16'.")
    if width in (32, "bfloat16"):
        name = "float32" if width == 32 else "bfloat16"
    elif not signed:
        name = "fp8_positive" if width == "fp8" else f"log{width}"
    elif width == 16:
        name = "ratio16" if paired else "signed16"
    elif decay is None or decay > _SLOW:
        name = "signed8"
    elif width == "fp8":
        name = "fp8_ratio" if paired else "fp8"
    else:
        name = f"{'ratio' if paired else 'signed'}{4 if width == 2 and not linear else width}"
    return FORMATS[name]


def signed_formats(decay: float = 0.0) -> set[str]:
    """The names of the formats that can hold a signed average with this decay."""
    cases = itertools.product(_WIDTHS, (False, True), (False, True))
    return {
        choose(width, signed=True, decay=decay, paired=paired, linear=linear).name for width, paired, linear in cases
    }


def for_any_decay(format: Format) -> Format:
    """The same format, encoded so that a value which moves by less than half a gap a step still moves."""
    return dataclasses.replace(format, fades=False) if isinstance(format, Ratio) else format
