"""Meshes of eight devices, and what XLA has compiled for them."""

import math
import re

import jax
from jax.sharding import AxisType, NamedSharding

import lowbit_optax as lowbit

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
MESHES = {"auto": (AUTO, AUTO), "explicit": (EXPLICIT, EXPLICIT), "mixed": (EXPLICIT, AUTO)}
BOTH = ("x", "y")


def make_mesh(kind="auto"):
    return jax.make_mesh((2, 4), BOTH, axis_types=MESHES[kind])


def collectives(compiled):
    """The types that each gives, and its name."""
    return re.findall(
        r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)", compiled.as_text()
    )


def largest(compiled, name):
    """The elements in the largest array that a collective of this name gives."""
    types = " ".join(types for types, found in collectives(compiled) if found == name)
    return max((math.prod(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)\]", types)), default=0)


def described(tx, cases, mesh):
    """The parameters and the state for `{path: (shape, spec)}`, as shapes with shardings."""
    params = {path: jax.ShapeDtypeStruct(shape, "float32") for path, (shape, _) in cases.items()}
    shardings = {path: NamedSharding(mesh, spec) for path, (_, spec) in cases.items()}
    both = (params, jax.eval_shape(tx.init, params)), (shardings, lowbit.state_shardings(tx, params, shardings))
    return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), *both)


def spare_bytes(compiled, params):
    """The temporary bytes for each weight that a device holds."""
    weights = sum(math.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(params))
    return compiled.memory_analysis().temp_size_in_bytes / weights
