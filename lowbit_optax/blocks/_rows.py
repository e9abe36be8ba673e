"""Runs a program whose ports have `rows` on a back end that knows only whole arrays."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ._layout import Layout
from ._program import FOLDED_ROWS, Leaf, Port, Program

BackEnd = Callable[[Program, Sequence[Leaf]], list[list[jax.Array]]]


def without_rows(back_end: BackEnd, program: Program, leaves: Sequence[Leaf]) -> list[list[jax.Array]]:
    """As `back_end`, with XLA repeating the rows before it and folding them after."""
    inputs, outputs = (tuple(port._replace(rows="") for port in ports) for ports in (program.inputs, program.outputs))
    repeated = [
        Leaf(layout, [jnp.broadcast_to(x, layout.shape) if port.rows else x for port, x in zip(program.inputs, arrays)])
        for layout, arrays in leaves
    ]
    results = back_end(dataclasses.replace(program, inputs=inputs, outputs=outputs), repeated)
    return [
        [_fold(port, leaf.layout, x) if port.rows else x for port, x in zip(program.outputs, arrays)]
        for leaf, arrays in zip(leaves, results)
    ]


def _fold(port: Port, layout: Layout, array: jax.Array) -> jax.Array:
    array, reduce = array.reshape(layout.rows, -1), getattr(lax, port.rows)
    whole, left = jnp.split(array, [layout.rows - layout.rows % FOLDED_ROWS])
    groups = [whole.reshape(-1, FOLDED_ROWS, layout.columns), left[None]]
    return jnp.concatenate([reduce(group, (1,)) for group in groups if group.size]).reshape(port.shape(layout))
