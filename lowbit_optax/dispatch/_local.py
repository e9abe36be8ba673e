"""One device's part in a launch: the kernel on its shards, and the exchanges that give it whole blocks."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ..blocks import MOST_PIECES, Kind, Layout, Leaf, Program, block_starts, in_pieces
from ._job import Job
from ._platforms import run_on_one_device
from ._routes import Route
from .splits import Split, Ways, mesh_axes, shard_shape, shards

_LEAST_PIECE = 2**13  # The temporaries of fewer elements do not matter.


def run_shards(job: Job, routes: Sequence[Route], ways: Ways, *operands: jax.Array) -> list[jax.Array]:
    """This device's shards of the job's outputs, from its shards of the operands. All mesh axes must be manual."""
    program = job.program.given_starts() if job.program.positional else job.program
    results: dict[int, list[jax.Array]] = {}
    staying: dict[int, Leaf] = {}
    for i, ((layout, arrays), route) in enumerate(zip(job.leaves(operands), routes)):
        shard = Layout(shard_shape(layout.shape, route.work, ways), layout.axes, layout.block)
        shard = shard if job.program.blockwise else shard._replace(axes=1)
        if job.program.positional:
            corner = [_index(axes) * jnp.uint32(size) for axes, size in zip(route.work, shard.shape)]
            arrays = [*arrays, block_starts(layout, shard, corner)]
            count = len(job.program.inputs)
            route = route._replace(ports=(*route.ports[:count], route.work, *route.ports[count:]))
        if route.home == route.work:
            staying[i] = Leaf(shard, arrays)
        else:
            results[i] = _run_exchanging(job, program, layout, route, ways, arrays)
    if staying:
        results.update(zip(staying, run_on_one_device(program, list(staying.values()), job.implementation)))
    return [x for i in sorted(results) for x in results[i]]


def _run_exchanging(
    job: Job, program: Program, layout: Layout, route: Route, ways: Ways, operands: Sequence[jax.Array]
) -> list[jax.Array]:
    first, shard = len(layout.leading), shard_shape(layout.shape, route.work, ways)
    inputs, outputs = route.ports[: len(program.inputs)], route.ports[len(program.inputs) :]
    spare = tuple(name for name in mesh_axes(route.home) if name not in mesh_axes(route.work))
    # With spare mesh axes, the rows of a piece are laid end to end and padded, so that those can divide them.
    flat_home, flat_work = ((), *route.home[first:]), (spare, *route.work[first:])

    def fetch(array: jax.Array, split: Split) -> jax.Array:
        if not spare:
            return array if split == route.work else _exchange(_in_row_order(array), split, route.work, ways)
        rows = array.reshape(-1, *array.shape[first:])
        rows = jnp.pad(rows, [(0, -len(rows) % ways(spare))] + [(0, 0)] * layout.axes)
        if split == route.home:
            return _exchange(rows, flat_home, flat_work, ways)
        return lax.dynamic_index_in_dim(rows.reshape(ways(spare), -1, *rows.shape[1:]), _index(spare), keepdims=False)

    def send_back(array: jax.Array, split: Split, leading: tuple[int, ...]) -> jax.Array:
        if not spare:
            return array if split == route.work else _in_row_order(_exchange(array, route.work, split, ways))
        if split == route.home:
            rows = _exchange(array, flat_work, flat_home, ways)
        else:
            rows = lax.all_gather(array, spare, tiled=True)
        return rows[: math.prod(leading)].reshape(*leading, *rows.shape[1:])

    def run(piece: list[jax.Array]) -> list[jax.Array]:
        fetched = [fetch(x, split) if split else x for x, split in zip(piece, inputs)]
        sample = next(i for i, port in enumerate(program.inputs) if port.kind != Kind.SCALAR)
        part = layout._replace(shape=fetched[sample].shape[: -layout.axes] + shard[first:])
        (results,) = run_on_one_device(program, [Leaf(part, fetched)], job.implementation)
        return [send_back(x, split, piece[sample].shape[:first]) for x, split in zip(results, outputs)]

    # Each exchange waits on the network, so a leaf has as few pieces as its share of all the weights allows. It has at
    # least two, since XLA would start all the exchanges that are not in loops at once.
    pieces = max(-(-MOST_PIECES * layout.size // max(job.weights, layout.size)), 2)
    pieces = min(pieces, layout.size // shards(route.home, ways) // _LEAST_PIECE)
    axis = max(range(first), key=shard.__getitem__)
    shapes = [shard_shape(port.shape(layout), split, ways) for port, split in zip(program.outputs, outputs)]
    late = job.implementation == "xla" and jax.default_backend() == "cpu"
    return in_pieces(run, program, operands, shapes, axis=axis, length=shard[axis], pieces=pieces, write_late=late)


def _exchange(array: jax.Array, source: Split, target: Split, ways: Ways) -> jax.Array:
    """The shard under `target`, from that under `source`. On each axis, one's mesh axes begin with the other's."""
    leaving = [old[len(new) :] for old, new in zip(source, target)]
    arriving = [new[len(old) :] for old, new in zip(source, target)]
    names = mesh_axes(tuple(leaving))
    # Each mesh axis that moves becomes an axis of the array. It counts receivers before the exchange, senders after.
    sizes: dict[object, int] = {name: ways([name]) for name in names}
    sizes |= {axis: size // ways(arriving[axis]) for axis, size in enumerate(array.shape)}
    before, after = ([x for axis, own in enumerate(side) for x in (*own, axis)] for side in (arriving, leaving))
    sent: list[object] = [*names, *range(array.ndim)]
    parts = array.reshape([sizes[x] for x in before]).transpose([before.index(x) for x in sent])
    parts = lax.all_to_all(parts.reshape(ways(names), -1), names, 0, 0).reshape(parts.shape)
    shape = [sizes[axis] * ways(own) for axis, own in enumerate(leaving)]
    return parts.transpose([sent.index(x) for x in after]).reshape(shape)


def _in_row_order(piece: jax.Array) -> jax.Array:
    """Keeps XLA from transposing the whole array that this is a piece of, to suit the exchange."""
    return lax.optimization_barrier(piece.reshape(-1)).reshape(piece.shape)


def _index(axes: tuple[str, ...]) -> jax.Array:
    return lax.axis_index(axes).astype(jnp.uint32) if axes else jnp.uint32(0)
