"""The keys of one parameter's state."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator

from ...transforms import Storage

DITHER, STEP, SLOW_STEP, RESIDUAL = "dither_step", "step", "slow_step", "residual"
COUNTS = (DITHER, STEP, SLOW_STEP)
NON_NEGATIVE = ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum")
MOMENTS = ("exp_avg", "exp_avg_slow", "grad_avg", "momentum_buffer", "trace", *NON_NEGATIVE)
_DESCRIBED = re.compile(r"\S+ v\d+ ")
_SCALES = re.compile(r" scales\d+$")


def is_described(key: object) -> bool:
    """Whether the key spells out a format, as those of codes, scales and residuals do."""
    return isinstance(key, str) and bool(_DESCRIBED.match(key))


def is_scales(key: str) -> bool:
    return bool(_SCALES.search(key))


def is_residual(key: str) -> bool:
    return key.startswith(f"{RESIDUAL} ")


def is_coded(keys: Iterable[str]) -> bool:
    """Whether any moment among these keys is quantized."""
    return any(is_described(key) and not is_residual(key) for key in keys)


def is_ours(key: object, moments: Collection[str]) -> bool:
    """False for what a wrapper or a user has added to the state of an optimizer with these moments."""
    return key in moments or key in COUNTS or is_described(key)


def moment_keys(name: str, storage: Storage) -> Iterator[str]:
    """The key of a moment's codes, then those of its scales. They spell out the format, so none is misread."""
    key = f"{name} {storage._replace(why='').key}"
    return itertools.chain([key], (f"{key} scales{i}" for i in itertools.count()))


def asked_for(keys: Iterable[str]) -> set[str]:
    """The options that the keys of a state show, apart from the formats that the decay rates chose."""
    return {re.sub(r" (format|over)=\S+", "", key) for key in keys if not is_scales(key) and key not in COUNTS}
