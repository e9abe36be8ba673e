"""Measures what each format would cost each parameter, on the user's own gradients."""

import dataclasses
import glob
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .. import trees
from ..transforms import Config, Width, quantize
from ..trees import PyTree
from ._summary import summary
from ._tables import aligned


@dataclasses.dataclass(frozen=True, repr=False)
class Advice:
    """What `advise` found. It prints as a table and a line to paste in.

    Attributes:
        errors: By path and format, the update's relative error against float32 state.
        sizes: By path and format, the bytes of state.
        choices: The format to use for each path.

    Example:
        >>> import lowbit_optax as lowbit
        >>> advice = lowbit.Advice({}, {}, {"a": 4, "b": 4, "embed": 8})
        >>> tx = lowbit.adamw(1e-3, bits=lowbit.by_path(advice.rules, advice.default))
    """

    errors: dict[str, dict[Width, float]]
    sizes: dict[str, dict[Width, int]]
    choices: dict[str, Width]

    @property
    def default(self) -> Width:
        """The commonest choice."""
        chosen = list(self.choices.values())
        return max(chosen, key=chosen.count, default=8)

    @property
    def rules(self) -> dict[str, Width]:
        """The other choices, as `by_path` takes them."""
        return {glob.escape(path): width for path, width in self.choices.items() if width != self.default}

    @property
    def bytes(self) -> int:
        return sum(self.sizes[path][width] for path, width in self.choices.items())

    def __repr__(self) -> str:
        widths = [width for width in next(iter(self.errors.values()), {}) if width != 32]
        lines = [("path", *(f"error at {width}" for width in widths), "choice")]
        for path in sorted(self.errors, key=lambda path: -sum(self.errors[path].values())):
            lines.append((path, *(f"{self.errors[path][width]:.3f}" for width in widths), str(self.choices[path])))
        rules = f"bits=lowbit.by_path({self.rules!r}, default={self.default!r})"
        return (
            f"{aligned(lines, '<' + '>' * (len(widths) + 1))}\n\n{self.bytes:,} bytes of state for these with\n{rules}"
        )


def advise(
    inner: optax.GradientTransformation,
    params: PyTree,
    gradients: Iterable[PyTree],
    *,
    max_error: float | None = None,
    max_bytes: float | None = None,
    formats: Sequence[Width] = (4, 8, 16),
    sample_size: int = 16384,
    min_size: int = Config.min_size,
    block_size: int = Config.block_size,
) -> Advice:
    """Measures each format's error on each parameter, and finds the rules that meet a budget.

    Only a sample of whole blocks from each parameter is followed, so no second copy of the state is held.

    Args:
        inner: The plain Optax optimizer, such as `optax.adamw(1e-3)`.
        params: The parameters.
        gradients: The gradients of some consecutive steps, at least two. A generator may train as it goes.
        max_error: Give each parameter the smallest format whose error is at most this. The default is 0.05.
        max_bytes: Or: make the worst error as small as this many bytes allow, for the parameters reported.
        formats: The formats to try, besides 32 bits.
        sample_size: About how many elements of each parameter to follow.
        min_size: As in `quantize`. Smaller parameters are not reported.
        block_size: As in `quantize`.

    Returns:
        An `Advice`, which prints as a table, worst first, and a `by_path` rule to paste in.

    Example:
        >>> import jax, jax.numpy as jnp, lowbit_optax as lowbit, optax
        >>> params = {"w": jnp.zeros((64, 128))}
        >>> gradients = ({"w": jax.random.normal(jax.random.key(i), (64, 128))} for i in range(5))
        >>> lowbit.advise(optax.adam(1e-3), params, gradients, formats=(4, 8), max_error=0.05).choices
        {'w': 8}
    """
    if max_error is not None and max_bytes is not None:
        raise ValueError("Give max_error or max_bytes, not both.")
    if unsampled := {"rank1", "factored"}.intersection(formats):
        raise ValueError(f"advise cannot measure {unsampled.pop()!r}: it depends on the whole array, not on a sample.")
    if isinstance(gradients, Mapping):
        raise TypeError("advise takes the gradients of several steps, as a list or a generator, and not one tree.")
    widths = list(dict.fromkeys([*formats, 32]))
    weights = trees.by_name(params)
    sizes: dict[str, dict[Width, int]] = {}
    for width in widths:
        state = jax.eval_shape(quantize(inner, bits=width, min_size=min_size, block_size=block_size).init, params)
        for row in summary(state).rows:
            if row.moment and weights[row.path].size >= min_size:
                sizes.setdefault(row.path, dict.fromkeys(widths, 0))[width] += row.bytes
    optimizers = {width: quantize(inner, bits=width, min_size=0, block_size=block_size) for width in widths}
    errors = _measure(optimizers, params, gradients, _sampler(sample_size, block_size), list(sizes))

    def choose(limit: float) -> Advice:
        fitting = {path: [width for width in widths if errors[path][width] <= limit] for path in sizes}
        return Advice(errors, sizes, {path: min(fitting[path], key=sizes[path].__getitem__) for path in sizes})

    if max_bytes is None:
        return choose(0.05 if max_error is None else max(max_error, 0))
    limits = sorted({0.0, *(error for by_width in errors.values() for error in by_width.values())})
    if (least := choose(limits[-1]).bytes) > max_bytes:
        raise ValueError(f"The smallest of the formats {list(formats)} takes {least:,} bytes, more than max_bytes.")
    return next(advice for advice in map(choose, limits) if advice.bytes <= max_bytes)


def _sampler(sample_size: int, block_size: int) -> Callable[[PyTree], PyTree]:
    """A function that takes whole blocks, spread evenly, from each array of a tree."""

    def sample(x: jax.Array) -> jax.Array:
        x = x.astype(np.float32) if x.dtype in (jnp.bfloat16, np.float16) else x
        if x.size <= max(sample_size, block_size):
            return x
        columns = x.shape[-1] if x.shape[-1] >= block_size else x.size
        per_row = columns // block_size
        picks = np.linspace(0, x.size // columns * per_row - 1, max(sample_size // block_size, 1)).astype(np.int64)
        rows, starts = np.divmod(np.unique(picks), per_row)
        blocks = x.reshape(-1, columns)[rows[:, None], starts[:, None] * block_size + np.arange(block_size)]
        return blocks.reshape(*[1] * (x.ndim - 2), -1, block_size) if x.ndim > 1 else blocks.ravel()

    return jax.jit(lambda tree: jax.tree.map(sample, tree))


def _measure(
    optimizers: dict[Width, Any],
    params: PyTree,
    gradients: Iterable[PyTree],
    sample: Callable[[PyTree], PyTree],
    paths: list[str],
) -> dict[str, dict[Width, float]]:
    shapes = {path: np.shape(x) for path, x in trees.by_name(params).items()}
    weights = sample(params)
    states = {width: tx.init(weights) for width, tx in optimizers.items()}
    squares = {path: dict.fromkeys(optimizers, 0.0) for path in paths}  # of the errors, and under 32 of the updates
    steps = itertools.count()
    for grads, number in zip(gradients, steps):
        found = {path: np.shape(x) for path, x in trees.by_name(grads).items()}
        if misfits := dict(found.items() ^ shapes.items()):
            raise ValueError(f"Gradient {number} does not fit the parameters at {min(misfits)!r}.")
        grads, updates = trees.with_leaves(weights, jax.tree.leaves(sample(grads))), {}
        for width, tx in optimizers.items():
            update, states[width] = tx.update(grads, states[width], weights)
            updates[width] = trees.by_name(jax.device_get(update))
        for path, width in itertools.product(paths, optimizers):
            exact = updates[32][path].astype(np.float64)
            if not np.isfinite(exact).all():
                raise ValueError(f"Gradient {number} gives {path!r} an update that is not finite, even in 32 bits.")
            squares[path][width] += np.square(exact if width == 32 else updates[width][path] - exact).sum()
    if next(steps) < 2:
        raise ValueError("advise needs the gradients of at least two steps: the first update is always exact.")
    return {
        path: {width: math.sqrt(total / sums[32]) if width != 32 and sums[32] else 0.0 for width, total in sums.items()}
        for path, sums in squares.items()
    }
