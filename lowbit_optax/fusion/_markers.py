"""Operations that mean something to the fusion pass. They may only be used in a function given to `fuse`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from ..blocks import Kind, Layout, Port
from ..formats import Codec, dither
from ._node import Node


class Encoded(NamedTuple):
    """The stored moments of one parameter: for each, its codes, and its scales or None."""

    codes: Sequence[jax.Array]
    scales: Sequence[jax.Array | None]

    @property
    def arrays(self) -> list[jax.Array]:
        return [*self.codes, *(scales for scales in self.scales if scales is not None)]

    @classmethod
    def split(cls, codec: Codec, arrays: Sequence[Any]) -> "Encoded":
        """The reverse of `arrays`."""
        count = len(codec.formats)
        scales = iter(arrays[count:])
        return cls(arrays[:count], [next(scales) if format.scaled else None for format in codec.formats])


def _marker(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, avals, **params: avals)
    return primitive


decode_p, encode_p, index_p, noise_p, move_p = map(_marker, ("decode", "encode", "index", "noise", "move"))
through_p, lost_p = _marker("straight_through"), _marker("lost")
# A `select_n` between what `encode` gave, which is input number `fresh`, and another array of that `port`.
keep_p = _marker("keep")
STORING = (encode_p, keep_p)
MARKERS = (decode_p, index_p, noise_p, move_p, through_p, lost_p, *STORING)
nested_p = _marker("fused")


def stored_ports(codec: Codec) -> list[Port]:
    """The ports of a parameter's codes, then of its scales."""
    codes = [Port(Kind.ELEMENT, jnp.dtype(format.dtype), format.per_byte) for format in codec.formats]
    return codes + [Port(Kind.BLOCK, np.dtype(np.int32)) for format in codec.formats if format.scaled]


def stored_port(node: Node, output: int) -> Port:
    """The port of one output of a STORING node."""
    return node.params.get("port") or stored_ports(node.params["codec"])[node.outputs.index(output)]


def cuts_blocks(node: Node, axis: int) -> bool:
    """Whether `node` decodes or stores blocks that run along `axis`."""
    if node.primitive not in (decode_p, lost_p, *STORING) or axis < len(node.params["layout"].leading):
        return False
    ports = [node.params["port"]] if node.primitive is keep_p else stored_ports(node.params["codec"])
    return any(port.kind == Kind.BLOCK or port.per_byte > 1 for port in ports)


def decode(codec: Codec, layout: Layout, stored: Encoded, path: str, implementation: str | None) -> list[jax.Array]:
    """The float32 moments that `stored` holds for the parameter at `path`."""
    avals = tuple(jax.typeof(codes).update(shape=layout.shape, dtype=np.dtype(np.float32)) for codes in stored.codes)
    return decode_p.bind(
        *stored.arrays, codec=codec, layout=layout, path=path, implementation=implementation, avals=avals
    )


def encode(
    codec: Codec,
    layout: Layout,
    moments: Sequence[jax.Array],
    old: Encoded,
    step: ArrayLike,
    salt: int,
    implementation: str | None,
) -> Encoded:
    """What to store of `moments` in place of `old`. The dither follows `step` and `salt`."""
    varying = jax.typeof(moments[0]).manual_axis_type
    avals = tuple(
        jax.typeof(array).update(manual_axis_type=varying, memory_space=jax.memory.Space.Device) for array in old.arrays
    )
    operands = _encoding_operands(moments, old, step, salt)
    arrays = encode_p.bind(*operands, codec=codec, layout=layout, implementation=implementation, avals=avals)
    return Encoded.split(codec, arrays)


def lost(
    codec: Codec, layout: Layout, position: int, moments: Sequence[jax.Array], old: Encoded, step: ArrayLike, salt: int
) -> jax.Array:
    """What `encode` takes from the moment at `position`. A kernel that does both does the work once."""
    operands, avals = _encoding_operands(moments, old, step, salt), (jax.typeof(moments[position]),)
    return lax.stop_gradient(lost_p.bind(*operands, codec=codec, layout=layout, position=position, avals=avals)[0])


def _encoding_operands(moments: Sequence[jax.Array], old: Encoded, step: ArrayLike, salt: int) -> list[ArrayLike]:
    return [flat_index(moments[0]), step, np.uint32(salt), *moments, *old.arrays[len(moments) :]]


def flat_index(like: jax.Array) -> jax.Array:
    """Each element's position in the whole array, as a uint32 that wraps."""
    aval = jax.typeof(like)
    (index,) = index_p.bind(avals=(jax.core.ShapedArray(aval.shape, np.uint32, sharding=aval.sharding),))
    # Inside shard_map the whole array is out of sight. Stacking the shards is exact for a split of the first axis.
    axes = tuple(axis for axis in aval.sharding.mesh.axis_names if axis in aval.manual_axis_type.varying)
    return index + lax.axis_index(axes).astype(np.uint32) * np.uint32(like.size % 2**32) if axes else index


def noise(like: jax.Array, step: jax.Array, salt: int, path: str) -> jax.Array:
    """The dither for each element of `like`. What uses it joins any kernel of the parameter at `path`."""
    index = flat_index(like)
    return noise_p.bind(index, step, np.uint32(salt), path=path, avals=(jax.typeof(index),))[0]


def move(array: jax.Array, space: Any) -> jax.Array:
    """`array` in host or device memory. A kernel's operands make the trip only when its turn comes."""
    return move_p.bind(array, space=space, avals=(jax.typeof(array).update(memory_space=space),))[0]


def straight_through(value: jax.Array, like: jax.Array) -> jax.Array:
    """The float32 `value` with the derivative of `like`, of which it is a rounding."""
    return through_p.bind(value, like, avals=(jax.typeof(value),))[0]


@jax.custom_jvp
def _straight_through(value: jax.Array, like: jax.Array) -> jax.Array:
    return value


_straight_through.defjvp(lambda primals, tangents: (_straight_through(*primals), tangents[1]))


def _index(*, avals: Any) -> list[jax.Array]:
    (aval,) = avals
    sharding = aval.sharding if any(aval.sharding.spec) else None
    index = jnp.zeros((), np.uint32)
    for axis, size in enumerate(aval.shape):
        index = index * np.uint32(size % 2**32) + lax.broadcasted_iota(
            np.uint32, aval.shape, axis, out_sharding=sharding
        )
    return [index]


# What each marker means where XLA, not a kernel, needs its value. Only float32 state is decoded that way.
IN_XLA: dict[Primitive, Callable[..., Sequence[jax.Array]]] = {
    decode_p: lambda *arrays, avals, **_: arrays[: len(avals)],
    index_p: _index,
    noise_p: lambda *operands, **_: [dither(*map(jnp.asarray, operands))],
    through_p: lambda value, like, *, avals: [_straight_through(value, like)],
    move_p: lambda array, *, space, avals: [jax.device_put(array, space)],
}
