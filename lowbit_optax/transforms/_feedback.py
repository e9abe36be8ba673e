"""Gives the weights now what rounding takes from a moment, so that the sum of the updates survives any grid.

An amount `e` that is lost from an average would have been in it as `e`, `decay * e`, and so on, in the steps to come.
If the update is linear in the average, it is made up for by one update from the old average plus `e / (1 - decay)`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.typing import ArrayLike

from .. import fusion, trees
from ..roles import Reading
from ..trees import PyTree
from ._state import Moment


class Rerun:
    """Runs a traced update, and then again only as much of it as a change of its state touches.

    Attributes:
        result: The updates and the new state of the first run.
    """

    def __init__(self, update: Reading) -> None:
        self._update, jaxpr = update, update.jaxpr.jaxpr
        variables = dict(zip(update.arrays, jaxpr.invars))
        self._places = {place: variables.get(x) for place, x in trees.by_name(update.inputs[1]).items()}
        arguments = zip([*jaxpr.constvars, *jaxpr.invars], [*update.jaxpr.consts, *update.arrays.values()])
        self._values: dict[Any, Any] = {}
        self._values = self._evaluate(dict(arguments), everything=True)
        self.result = self._outputs(self._values)

    def __call__(self, state: Mapping[str, jax.Array]) -> tuple[PyTree, PyTree]:
        """The result with these arrays of the old state in place of the first run's."""
        return self._outputs(self._evaluate({self._places[place]: x for place, x in state.items()}, everything=False))

    def _evaluate(self, changed: dict[Any, Any], *, everything: bool) -> dict[Any, Any]:
        values, touched = self._values | changed, set(changed)
        for eqn in self._update.jaxpr.jaxpr.eqns:
            if everything or (eqn.outvars and any(isinstance(x, core.Var) and x in touched for x in eqn.invars)):
                values.update(zip(eqn.outvars, fusion.Node.of(eqn, ()).bind(_read(values, eqn.invars))))
                touched.update(eqn.outvars)
        return values

    def _outputs(self, values: Mapping[Any, Any]) -> tuple[PyTree, PyTree]:
        return trees.with_leaves(self._update.shapes, _read(values, self._update.jaxpr.jaxpr.outvars))


def _read(values: Mapping[Any, Any], atoms: Sequence[Any]) -> list[Any]:
    return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]


def fed_back(
    rerun: Rerun,
    old: Mapping[str, jax.Array],
    losses: Sequence[tuple[Moment, jax.Array]],
    decays: Mapping[str, ArrayLike | None],
) -> PyTree:
    """The updates, with each moment's loss made up for. `decays` has those that are plain numbers, by place."""
    known = dict(decays) | _measured(rerun, {m.place: old[m.place] for m, _ in losses if decays[m.place] is None})
    changed = {}
    for moment, lost in losses:
        rate = 1 - jnp.asarray(known[moment.place], jnp.float32)
        count = old.get(trees.join(moment.name.rpartition("/")[0] or trees.ROOT, "count"))
        changed[moment.place] = old[moment.place] + lost * (_early_share(rate, count) / rate)
    return rerun(changed)[0]


def _measured(rerun: Rerun, moments: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Decays that are arrays, as the derivatives of the new moments. A kernel sees that they are scalars."""

    def new(moments: dict[str, jax.Array]) -> dict[str, jax.Array]:
        state = trees.by_name(rerun(moments)[1])
        return {place: state[place] for place in moments}

    return jax.jvp(new, [moments], [jax.tree.map(jnp.ones_like, moments)])[1] if moments else {}


@jax.jit
def _early_share(rate: jax.Array, count: jax.Array | None) -> ArrayLike:
    """An average that counts its steps is scaled up in the first ones, by more than it will be in those to come.

    This fits the share of a loss that makes up for that, under Adam's correction.
    """
    if count is None:
        return 1.0
    age = (count.astype(jnp.float32) + 1) * rate
    return jnp.minimum(2 * age / (1 + 1.2 * age), 1)
