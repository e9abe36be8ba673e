"""A report of how a state is stored."""

import dataclasses
import math
from typing import NamedTuple

import jax

from .. import trees
from ..formats import EXACT
from ..transforms import QuantizedState, RoundWeightsState, batch_shape, read_moments
from ..trees import PyTree
from ._tables import Line, aligned, fold

REASONS = {
    "full_precision": "full_precision",
    "stable_embedding": "a stable embedding",
    "min_size": "fewer elements than min_size",
    "weights": "a copy of the weights: exact",
    "difference": "part of a difference under a root: exact",
    "unclear": "role unclear: exact",
    "untraced": "role unclear, since the update cannot be traced without real arguments: exact",
    "shared": "it spans parameters whose options differ: exact",
    "maximum": "a running maximum never forgets an error, and needs 16 bits",
    "feeds_maximum": "it feeds a running maximum, and needs 16 bits",
    "signed": "the update is not linear in it, so it needs 4 bits",
    "slow": "a slow average needs 8 bits",
    "adjustable": "its decay is not in static_args and may be raised, and a slow average needs 8 bits",
    "unknown_decay": "its decay is not a plain number, and a slow average needs 8 bits",
}


class Row(NamedTuple):
    """One array of state.

    Attributes:
        path: The parameter's path, or the array's own in the state if it follows no parameter.
        moment: Optax's name for it, such as "mu".
        format: How it is stored.
        bytes: Its size, scales included.
        float32_bytes: Its size under plain Optax with float32 weights.
        reason: Why it is wider than `bits` says, if it is.
    """

    path: str
    moment: str
    format: str
    bytes: int
    float32_bytes: int
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """How a state is stored, as `summary` returns it. It prints as a table that fits on a screen.

    Attributes:
        rows: One for each array but the scalars.
        weights: The elements of the parameters that have state of ours.

    Example:
        >>> import jax.numpy as jnp, lowbit_optax as lowbit
        >>> lowbit.summary(lowbit.adam(1e-3, bits=4).init({"w": jnp.ones((64, 128))})).bits_per_weight
        8.5
    """

    rows: tuple[Row, ...]
    weights: int

    @property
    def bytes(self) -> int:
        return sum(row.bytes for row in self.rows)

    @property
    def float32_bytes(self) -> int:
        return sum(row.float32_bytes for row in self.rows)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.bytes / self.weights if self.weights else math.nan

    def __repr__(self) -> str:
        return self.table()

    def table(self, *, folded: bool = True) -> str:
        """The table as text.

        Args:
            folded: Whether a long table has one line for all repeats of a layer, and one for all small parameters.
        """
        by_path: dict[str, list[Row]] = {}
        for row in self.rows:
            by_path.setdefault(row.path, []).append(row)
        parameters = [_line(path, rows) for path, rows in by_path.items()]
        lines = [("path", "formats", "bytes", "32-bit bytes", "why wider")]
        for line in fold(parameters, REASONS["min_size"]) if folded else parameters:
            lines.append((line.path, line.formats, f"{line.bytes:,}", f"{line.float32_bytes:,}", line.reason))
        share = f"{self.bytes / self.float32_bytes:.1%} of 32-bit" if self.float32_bytes else ""
        per_weight = f", {self.bits_per_weight:.2f} bits per weight" if self.weights else ""
        lines.append(("total", "", f"{self.bytes:,}", f"{self.float32_bytes:,}", share + per_weight))
        return aligned(lines, "<<>><")


def _line(path: str, rows: list[Row]) -> Line:
    reasons = {row.reason for row in rows}
    why = reasons.pop() if len(reasons) == 1 else "; ".join(f"{row.moment}: {row.reason}" for row in rows if row.reason)
    formats = ", ".join(f"{row.moment} {row.format}".strip() for row in rows)
    return Line(path, formats, sum(row.bytes for row in rows), sum(row.float32_bytes for row in rows), why)


def summary(state: PyTree) -> Summary:
    """Reports the format and size of each array of state, and why any is wider than asked.

    Args:
        state: PyTree optimizer state, or its shapes from `jax.eval_shape`. Ours may sit anywhere in it.

    Returns:
        A `Summary`, which prints as a table. Its `table(folded=False)` lists every parameter of a large model.

    Example:
        >>> import jax, jax.numpy as jnp, lowbit_optax as lowbit
        >>> state = jax.eval_shape(lowbit.adamw(1e-3).init, {"w": jnp.ones((64, 128)), "b": jnp.ones(128)})
        >>> print(lowbit.summary(state))
        path   formats                  bytes  32-bit bytes  why wider
        b      mu float32, nu float32   1,024         1,024  fewer elements than min_size
        w      mu ratio8, nu log8      16,896        65,536
        total                          17,920        66,560  26.9% of 32-bit, 17.23 bits per weight
    """
    rows: list[Row] = []
    weights: dict[str, int] = {}
    ours = (QuantizedState, RoundWeightsState)
    nodes = jax.tree.leaves_with_path(trees.unbox(state), is_leaf=lambda node: isinstance(node, ours))
    batch = next((batch_shape(node) for _, node in nodes if isinstance(node, ours)), ())
    for keys, node in nodes:
        if not isinstance(node, ours):
            rows += _others({trees.name(keys): node}, "not under quantize", batch)
            continue
        if isinstance(node, QuantizedState):
            others, copies = trees.by_name(node.inner), math.prod(batch_shape(node))
            for path, moments in read_moments(node).items():
                weights[path] = copies * moments[0].storage.weights
                for moment in moments:
                    format, why = moment.storage.format, moment.storage.why
                    reason = REASONS.get(why, why) or ("bits=32" if format == EXACT.name else "")
                    plain = 4 * copies * math.prod(moment.storage.shape)
                    rows.append(Row(path, moment.field, format, sum(map(_bytes, moment.arrays)), plain, reason))
                    del others[moment.place]
            rows += _others(others, "not a float32 moment", batch_shape(node))
        for group in node.residuals.values():
            rows += [Row(path, "residual", x.dtype.name, _bytes(x), 0, "") for path, x in group.items()]
    return Summary(tuple(rows), sum(weights.values()))


def _others(arrays: dict[str, jax.Array], reason: str, batch: tuple[int, ...]) -> list[Row]:
    shaped = {path: x for path, x in arrays.items() if getattr(x, "shape", batch) not in (batch, ())}
    return [Row(path, "", x.dtype.name, _bytes(x), _bytes(x), reason) for path, x in shaped.items()]


def _bytes(array: jax.Array) -> int:
    return math.prod(array.shape) * array.dtype.itemsize
