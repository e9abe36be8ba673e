"""From a group's hyperparameters to its recipe, which changes only when the kernels must."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import optax
from jax.typing import ArrayLike

from ...formats import choose
from ...formats.whole import WHOLE
from ...transforms import WIDTHS, Options
from ..state import SLOW_STEP, STEP, Group, GroupRecipe
from . import _arguments

_SMALL = 2.0**-30  # stands for every hyperparameter that has no bearing on the formats
ADAMS_MOMENTS = {"mu": "exp_avg", "nu": "exp_avg_sq"}


@dataclasses.dataclass(frozen=True, eq=False)
class Algorithm:
    """What tells one named class from another.

    Attributes:
        rule: From the options and the hyperparameters to the transformation.
        moments: torch's name for each moment that Optax's state may have.
        numbers: The hyperparameters that may change at any step without a compilation.
        decays: Those of them that are decay rates.
        betas: How many numbers `betas` has.
        elementwise: Whether a part of a parameter can be stepped without the rest.
        takes_sparse: Whether a gradient may be sparse.
    """

    rule: Callable[..., optax.GradientTransformation]
    moments: Mapping[str, str]
    numbers: tuple[str, ...] = ("lr", "betas", "eps", "weight_decay")
    decays: tuple[str, ...] = ("betas",)
    betas: int = 2
    elementwise: bool = True
    takes_sparse: bool = False

    def recipe(self, group: Group, arguments: Sequence[str]) -> tuple[GroupRecipe, list[float]]:
        """What is fixed about the group's rule, and the numbers that are not."""
        fixed: list[tuple[str, object]] = []
        planned: list[tuple[str, tuple[float, ...]]] = []
        numbers: list[float] = []
        for name in arguments:
            value = group[name]
            if name not in self.numbers or (name == "momentum" and value == 0):  # No momentum needs no state.
                fixed.append((name, tuple(value) if isinstance(value, list) else value))
                continue
            values = _arguments.betas(value, self.betas) if name == "betas" else (_arguments.number(name, value),)
            planned.append((name, tuple(map(_like, values)) if name in self.decays else (_SMALL,)))
            numbers += values
        return _recipe(self, tuple(fixed), tuple(planned)), numbers


_first_decays: dict[object, float] = {}


@functools.lru_cache(maxsize=256)
def _like(decay: float) -> float:
    """The first decay rate seen that gets the same formats as `decay`, so that a schedule of rates shares one plan."""
    cases = itertools.product([width for width in WIDTHS if width not in WHOLE], (False, True), (False, True))
    formats = tuple(choose(width, signed=signed, decay=decay, paired=paired).name for width, signed, paired in cases)
    return _first_decays.setdefault((formats, decay == 0, decay >= 1), decay)


@functools.cache
def _recipe(
    algorithm: Algorithm, fixed: tuple[tuple[str, object], ...], planned: tuple[tuple[str, tuple[float, ...]], ...]
) -> GroupRecipe:
    for name, value in fixed:
        if isinstance(value, str) and name != "adjust_lr_fn":  # As a flag, any such string would count as true.
            raise ValueError(f"Invalid {name} value: {value!r}.")

    def build(numbers: Sequence[ArrayLike], options: Options) -> optax.GradientTransformation:
        arguments, remaining = dict(fixed), iter(numbers)
        for name, values in planned:
            arguments[name] = [next(remaining) for _ in values] if name == "betas" else next(remaining)
        return algorithm.rule(options, **arguments)

    numbers = [x for _, values in planned for x in values]
    build(numbers, {"bits": 8, "weight_rounding": None})  # so that the rule refuses bad arguments now
    names = {"count": STEP, "count_m2": SLOW_STEP, **algorithm.moments}
    return GroupRecipe(build, numbers, names, algorithm.elementwise)
