"""Every format by name, and the choice of one for a moment."""

from lowbit_optax.formats.base import Format
from lowbit_optax.formats.floats import Float8, Plain
from lowbit_optax.formats.logarithmic import Logarithmic
from lowbit_optax.formats.signed import Linear

EXACT = Plain("float32", 32)

FORMATS: dict[str, Format] = {
    f.name: f
    for f in (
        EXACT,
        Plain("bfloat16", 16),
        Float8("fp8", 8),
        Float8("fp8_ratio", 8, relative=True),
        Float8("fp8_positive", 8, signed=False),
        *(Logarithmic(f"log{bits}", bits) for bits in (2, 4, 8, 16)),
        *(Linear(f"signed{bits}", bits) for bits in (2, 4, 8, 16)),
        *(Linear(f"ratio{bits}", bits, relative=True) for bits in (2, 4, 8, 16)),
        Linear("slow_ratio8", 8, relative=True, slow=True),
    )
}


def choose(width: int | str, *, signed: bool, decay: float | None, paired: bool) -> Format:
    """The format for one moment. It is wider than asked where the narrow one would lose the moment.

    Args:
      width: 2, 4, 8, 16, 32, "fp8" or "bfloat16".
      signed: False for a non-negative moment that ends in a denominator.
      decay: The share of the moment that is left after a step without gradient, or None if it is not known.
      paired: Whether the parameter has a non-negative moment to normalise by.
    """
    if width not in (2, 4, 8, 16, 32, "fp8", "bfloat16"):
        raise ValueError(f"Unknown format {width!r}: use 2, 4, 8, 16, 32, 'fp8' or 'bfloat16'.")
    if width in (32, "bfloat16"):
        return FORMATS["float32" if width == 32 else "bfloat16"]
    if not signed:
        return FORMATS["fp8_positive" if width == "fp8" else f"log{width}"]
    if width != 16 and (decay is None or decay > 0.96):
        return FORMATS["slow_ratio8" if paired else "signed8"]
    if width == "fp8":
        return FORMATS["fp8_ratio" if paired else "fp8"]
    return FORMATS[f"ratio{width}" if paired else f"signed{width}"]
