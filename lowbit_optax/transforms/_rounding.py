"""Keeps small steps from vanishing in 16-bit weights."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .. import fusion, trees
from ..trees import PyTree
from ._callers import rounded_by_no_later_part
from ._halves import HALVES, compensated, dithered, is_half, residual_unit, stirred, update_to
from ._handover import KEY, with_open_handover, without_handover
from ._moments import at_rest, on_device, salt
from ._options import ROUNDINGS, WeightRounding, check_choice
from ._placement import full

__all__ = ["HALVES", "RoundWeightsState", "Rounding", "fresh_noise", "is_half", "residual_unit", "round_weights"]


class RoundWeightsState(NamedTuple):
    """The state of `round_weights`.

    Attributes:
        dither_step: Counts updates, as a uint32 that wraps.
        residuals: `residuals[mode][parameter path]` is what rounding took from a 16-bit weight.

    Example:
        >>> import jax.numpy as jnp, lowbit_optax as lowbit
        >>> list(lowbit.round_weights("kahan").init({"w": jnp.ones(8, jnp.bfloat16)}).residuals)
        ['v1 mode=kahan dtype=bfloat16']
    """

    dither_step: jax.Array
    residuals: dict[str, dict[str, PyTree]]


RoundWeightsState.__module__ = "lowbit_optax"  # Pickles name the class, so they must name it where it will stay.


def round_weights(mode: WeightRounding = "stochastic") -> optax.GradientTransformation:
    """Last in a chain: changes each update of a 16-bit weight so that `apply_updates` moves the weight without bias.

    Optimizers of ours earlier in the chain leave the rounding to it.

    Args:
        mode: "stochastic" rounds up or down by chance and needs no memory. "kahan" carries what was rounded off in
            2 bytes per weight, and "residual8" in 1. "nearest" changes nothing.

    Returns:
        A transformation that needs `params`. It leaves the updates of other weights as they are.

    Example:
        >>> import lowbit_optax as lowbit, optax
        >>> tx = optax.chain(lowbit.scale_by_adam(), optax.scale(-1e-3), lowbit.round_weights("kahan"))
    """
    check_choice("mode", mode, ROUNDINGS)
    rounding = Rounding(mode)

    def init(params: PyTree) -> RoundWeightsState:
        return RoundWeightsState(jnp.zeros((), np.uint32), rounding.init(params))

    @functools.partial(fusion.fuse, takes_gradients=True)
    def advance(updates: PyTree, state: RoundWeightsState, params: PyTree, paths: Collection[str]) -> Any:
        updates, residuals = rounding.apply(updates, updates, state.residuals, params, paths, state.dither_step)
        return updates, RoundWeightsState(state.dither_step + 1, residuals)

    def update(updates: PyTree, state: RoundWeightsState, params: PyTree = None) -> tuple[PyTree, RoundWeightsState]:
        return advance(updates, state, params, rounding.to_round_now(updates, state.residuals, params))

    return optax.GradientTransformation(init, update)


def fresh_noise(like: jax.Array, source: jax.Array, step: jax.Array, path: str) -> jax.Array:
    """The noise for rounding the array at `path`. It starts from the moments' dither, which a kernel has at hand."""
    return stirred(fusion.noise(like, step, salt(path), path), source, step)


@dataclasses.dataclass(frozen=True)
class Rounding:
    """One way to round weights.

    Attributes:
        mode: One of ROUNDINGS.
        offload: Whether the residuals live in host memory.
        compensation: The type of Kahan's residuals.
        dtypes: The types of weight that it applies to.
        is_asked_for: False if `mode` is only the default for `update`.
    """

    mode: WeightRounding
    offload: bool = False
    compensation: np.dtype = HALVES[0]
    dtypes: tuple[np.dtype, ...] = HALVES
    is_asked_for: bool = True

    @classmethod
    def of(cls, asked: WeightRounding | None, offload: bool, *, complete: bool) -> "Rounding":
        """`complete` says that the transformation is known to give a whole update, which can be rounded."""
        return cls(asked or ("stochastic" if complete else "nearest"), offload, is_asked_for=asked is not None)

    @property
    def is_final(self) -> bool:
        """Whether its transformation takes its update for the final one."""
        return self.is_asked_for or self.mode != "nearest"

    @property
    def residual_type(self) -> Any:
        return {"kahan": self.compensation.name, "residual8": "int8"}.get(self.mode)

    @property
    def key(self) -> str:
        return f"v1 mode={self.mode} dtype={self.residual_type}" if self.residual_type else "v1 no residuals"

    def init(self, params: PyTree) -> dict[str, dict[str, PyTree]]:
        residuals = {}
        for (path, param), box in zip(trees.by_name(params).items(), trees.boxes(params).values()):
            if self.residual_type and self._applies(param):
                zeros = full(param, 0, jax.ShapeDtypeStruct(param.shape, self.residual_type))
                residuals[path] = trees.rebox(
                    box, jax.device_put(zeros, jax.memory.Space.Host) if self.offload else zeros
                )
        # Even with no residuals there is a key, or msgpack would drop those of a checkpoint without a word.
        has_halves = any(map(is_half, jax.tree.leaves(params)))
        return with_open_handover({self.key: residuals} if has_halves or residuals else {})

    def to_round_now(self, grads: PyTree, residuals: PyTree, params: PyTree) -> frozenset[str]:
        """The paths whose updates `apply` is to round. `step`, or a later part of the chain, rounds the others."""
        tree = grads if params is None else params
        if not residuals and not any(map(self._applies, jax.tree.leaves(tree))):
            return frozenset()
        weights = trees.by_name(tree)
        names = weights if isinstance(params, optax.LookaheadParams) else trees.by_name(grads)
        paths = [path for path in names if self._applies(weights.get(path))]
        if paths and params is None and self.mode != "nearest":
            raise ValueError(f"Rounding the 16-bit weight {paths[0]!r} needs it: pass params, or round to 'nearest'.")
        self._check(without_handover(residuals), paths)
        if handover := residuals.get(KEY):
            kept = {path for path in paths if self.residual_type and not handover.knows(path, weights[path])}
            handover.requests.append((self, [path for path in paths if path not in kept]))
            paths = sorted(kept)
        return frozenset(rounded_by_no_later_part(paths) if paths and self.mode != "nearest" else ())

    def apply(
        self, updates: PyTree, grads: PyTree, residuals: PyTree, params: PyTree, paths: Collection[str], step: jax.Array
    ) -> tuple[PyTree, PyTree]:
        """The updates, rounded at `paths` and in the types of 16-bit `grads`, and the residuals. Runs under `fuse`."""
        new, gradients, weights = trees.by_name(updates), trees.by_name(grads), trees.by_name(params)
        carried = dict(residuals.get(self.key, {}))
        for path in sorted(paths):
            weight, update = weights[path], new[path].astype(np.float32)
            has_gradient = path in gradients and np.shape(gradients[path]) == weight.shape
            noise = fresh_noise(weight, gradients[path] if has_gradient else update, step, path)
            if self.residual_type:
                target, carried[path] = self.compensate(weight, update, carried[path], noise)
                new[path] = update_to(target, weight, update)
            else:
                new[path] = dithered(weight, update, noise)
        for path in new.keys() & gradients.keys():
            if is_half(gradients[path]):  # Optax's wrappers expect updates like the gradients.
                new[path] = new[path].astype(gradients[path].dtype)
        return trees.with_leaves(updates, new.values()), residuals | ({self.key: carried} if carried else {})

    def compensate(self, weight: jax.Array, update: jax.Array, residual: Any, noise: jax.Array) -> tuple[Any, Any]:
        """The new weight, as a float32, and its new residual as the state holds it."""
        target, left = compensated(weight, update, on_device(jax.tree.leaves(residual)[0], self.offload), noise)
        return target, trees.with_leaves(residual, [at_rest(left, self.offload)])

    def _applies(self, weight: object) -> bool:
        return hasattr(weight, "dtype") and weight.dtype in self.dtypes

    def _check(self, residuals: PyTree, paths: list[str]) -> None:
        found = {path: key for key, group in residuals.items() for path in group}
        expected = dict.fromkeys(paths, self.key) if self.residual_type else {}
        for path in sorted(found.keys() | expected.keys()):
            if found.get(path) != expected.get(path):
                raise ValueError(
                    f"The state's rounding residual for {path!r} is {found.get(path)!r}, "
                    f"but weight rounding {self.mode!r} on these weights takes {expected.get(path)!r}."
                )
