"""An Optax transformation's state for some weights as a flat list of tensors, and the routine that steps them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from numpy.typing import ArrayLike

from ... import fusion
from ...reports import Summary, summary
from ...transforms import step
from .._tensors import Spec, to_jax, to_torch, whole
from ..launch import Launcher, Routine, on_host, precision
from ._placement import filled, placed

# From the traced hyperparameters and the kind of device, to a transformation.
Build = Callable[[Sequence[jax.typing.ArrayLike], str], optax.GradientTransformation]


class FlatState:
    """The state that `tx` keeps for `weights`. `launcher` gives what steps it as a script on a device, if anything.

    Attributes:
        tx: The transformation with plain numbers for hyperparameters, from which the formats are chosen.
        specs: The state's arrays.
        structure: The tree that they make.
        positions: That tree, with each array's position in its place.
        fills: The constant that each array starts as, or None.
    """

    def __init__(
        self,
        tx: optax.GradientTransformation,
        build: Build,
        weights: Mapping[str, Spec],
        launcher: Callable[[torch.device], Launcher | None] = lambda _: None,
    ) -> None:
        self.tx, self.build, self.weights, self._launcher = tx, build, dict(weights), launcher
        with on_host(), precision(weights.values()):
            graph, _, self.structure = fusion.trace(tx.init)({name: spec.struct for name, spec in weights.items()})
            self._types = [graph.avals[value] for value in graph.outputs]
            self.specs = [Spec.of(jax.eval_shape(_unwrapped, aval) if _is_key(aval) else aval) for aval in self._types]
        self.positions = self.structure.unflatten(range(len(self.specs)))
        self.fills = [_fill(graph, value) for value in graph.outputs]
        self._routines: dict[Any, Routine] = {}

        def varying(weights: dict[str, jax.Array]) -> list[jax.Array]:
            leaves = jax.tree.leaves(tx.init(weights))
            return [_unwrapped(leaf) for leaf, fill in zip(leaves, self.fills) if fill is None]

        self._varying = jax.jit(varying)

    def initial(
        self, weights: Mapping[str, torch.Tensor], owners: Sequence[torch.Tensor], offloads: Sequence[bool]
    ) -> list[torch.Tensor]:
        """The first state, each array beside its owner. torch fills those that are constant, so JAX holds none."""
        computed: list[torch.Tensor] = []
        if any(fill is None for fill in self.fills):
            with on_host(), precision(self.specs):
                arrays = self._varying({name: to_jax(whole(x.detach()).cpu()) for name, x in weights.items()})
                computed = list(map(to_torch, arrays))
        return [
            placed(computed.pop(0), owner, offload) if fill is None else filled(spec, fill, owner, offload)
            for spec, fill, owner, offload in zip(self.specs, self.fills, owners, offloads)
        ]

    def summary(self) -> Summary:
        return summary(self.structure.unflatten(spec.struct for spec in self.specs))

    def routine(
        self, gradients: tuple[torch.dtype, ...], numbers: int, device: torch.device, extra: tuple[str, ...] = ()
    ) -> Routine:
        """The step on the weights, the state and the gradients. The last numbers are the `extra` arguments."""
        key = gradients, numbers, device, extra
        if key not in self._routines:
            written = [*self.weights.values(), *self.specs]
            read = [Spec.of_type(spec.shape, dtype) for spec, dtype in zip(written, gradients)]

            def function(arrays: list[jax.Array], numbers: list[jax.Array]) -> list[jax.Array]:
                given = {name: numbers[i - len(extra)] for i, name in enumerate(extra)}
                return self._step(self.build(numbers, device.type), arrays, given)

            self._routines[key] = Routine(
                function, written + read, len(written), numbers, device, self._launcher(device)
            )
        return self._routines[key]

    def _step(
        self, tx: optax.GradientTransformation, arrays: list[jax.Array], extra: dict[str, jax.Array]
    ) -> list[jax.Array]:
        count = len(self.weights)
        weights = dict(zip(self.weights, arrays))
        state = self.structure.unflatten(
            jax.random.wrap_key_data(x) if _is_key(aval) else x for x, aval in zip(arrays[count:], self._types)
        )
        # Updates take the gradients' type, and in 16 bits they would be rounded twice.
        gradients = {
            name: x.astype(jnp.promote_types(x.dtype, np.float32)) for name, x in zip(self.weights, arrays[-count:])
        }
        weights, state = step(tx, gradients, state, weights, **extra)
        new = [*map(weights.get, self.weights), *map(_unwrapped, self.structure.flatten_up_to(state))]
        for old, array in zip(arrays, new):
            if np.shape(array) != old.shape:
                raise ValueError(f"The transformation changes an array's shape from {old.shape} to {np.shape(array)}.")
        return [jnp.asarray(array, old.dtype) for old, array in zip(arrays, new)]


def _fill(graph: fusion.Graph, value: int) -> ArrayLike | None:
    """The constant that fills an array of state, if there is one and it is the same number in torch's type."""
    while (node := graph.producer(value)) and node.name in ("copy", "copy_p"):
        value = node.inputs[0]
    fill = graph.fill(value)
    return None if fill and jax.dtypes.issubdtype(graph.avals[value].dtype, np.unsignedinteger) else fill


def _is_key(array: object) -> bool:
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _unwrapped(array: jax.Array) -> jax.Array:
    return jax.random.key_data(array) if _is_key(array) else array
