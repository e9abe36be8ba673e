"""Says, once, when devices will hold much more than an even share of the state, and how to mend it."""

import math
import warnings
from typing import Literal, NamedTuple

from jax.sharding import NamedSharding, Sharding

from ..dispatch import splits
from ..trees import Shaped

Cause = Literal["mesh", "names", "guess"]

_TOLERATED, _NEGLIGIBLE = 1.15, 2**16  # times an even share, and bytes over it
_STATE_SHARDINGS = "take its shardings from `lowbit.state_shardings(tx, params, param_shardings)`"
_MESSAGES: dict[Cause, str] = {
    "mesh": "Each device will hold {cost}, since no axis of the scales of {path!r} divides among the devices that "
    "split it. To mend it, make the mesh with smaller axes, such as `jax.make_mesh((32, 16), ('x', 'y'))` with "
    "`P(('x', 'y'))` for one of 512, or with Auto axes, or pass a `block_size` that divides the shards.",
    "names": "Sharded by its axis names, each device will hold {cost}, since no name can say how to split the scales "
    f"of {{path!r}}. To mend it, {_STATE_SHARDINGS}.",
    "guess": "Sharded by its axis names, each device may hold up to {cost}, since `init` cannot see how many ways "
    "{path!r} is split. To mend it, call `init` under `with jax.set_mesh(mesh), nn.logical_axis_rules(rules):` (in "
    f"Haliax, `hax.axis_mapping(mapping)`), or {_STATE_SHARDINGS}.",
}
_said: set[tuple[bool, frozenset[tuple[str, int]]]] = set()


class UnevenStateWarning(UserWarning):
    """Part of the state is replicated on devices that split its parameter."""


class Share(NamedTuple):
    """The bytes of an array that each device would hold at best, and how many times that it does hold."""

    even: float
    copies: int


def placed_share(array: Shaped, param: Sharding | None, own: Sharding | None) -> Share:
    """The share of an array that has the sharding `own`, and whose parameter has `param`."""
    most, actual = (
        splits.shards(*splits.read(x, array.ndim)) if isinstance(x, NamedSharding) else 1 for x in (param, own)
    )
    return Share(math.prod(array.shape) * array.dtype.itemsize / most, max(most // actual, 1))


class Evenness:
    """Adds up the shares of a state's arrays."""

    def __init__(self) -> None:
        self._shares: list[tuple[str, Share, Cause]] = []

    def add(self, path: str, share: Share, cause: Cause) -> None:
        self._shares.append((path, share, cause))

    def warn(self) -> None:
        even = sum(share.even for _, share, _ in self._shares)
        held = sum(share.even * share.copies for _, share, _ in self._shares)
        if held <= _TOLERATED * even or held - even < _NEGLIGIBLE:
            return
        path, _, cause = max(self._shares, key=lambda entry: entry[1].even * (entry[1].copies - 1))
        # Frameworks trace `init` several times, and Python forgets what it has shown whenever a filter changes.
        key = cause == "mesh", frozenset((path, round(share.even)) for path, share, _ in self._shares)
        if key not in _said:
            _said.add(key)
            cost = f"{held / 1e6:,.1f} MB of optimizer state, {held / even:.1f} times an even share"
            warnings.warn(_MESSAGES[cause].format(cost=cost, path=path), UnevenStateWarning, stacklevel=4)
