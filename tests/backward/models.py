"""Small models whose layers are held in each of the ways that people hold them."""

import jax
import jax.numpy as jnp
from jax import lax

from tests import oracle

DEPTH, WIDTH = 3, 128
TOKENS = jnp.arange(8) * 5


def parameters(dtype=jnp.float32, axis=0, width=WIDTH, depth=DEPTH):
    layer = {"up": (width, 2 * width), "down": (2 * width, width), "gain": (width,)}
    layers = {name: (*shape[:axis], depth, *shape[axis:]) for name, shape in layer.items()}
    return jax.tree.map(lambda x: x / 16, oracle.normal({"embed": (40, width), "layers": layers}, dtype=dtype))


def unrolled_parameters(dtype=jnp.float32, **sizes):
    params = parameters(dtype, **sizes)
    return params | {"layers": [dict(zip(params["layers"], arrays)) for arrays in zip(*params["layers"].values())]}


def layer(x, w):
    return x + jnp.tanh(x * (1 + w["gain"]) @ w["up"]) @ w["down"], None


def through(body):
    """A loss whose first and last layers share their weights."""

    def loss(params, tokens):
        logits = body(params["layers"], params["embed"][tokens]) @ params["embed"].T
        return -jax.nn.log_softmax(logits.astype(jnp.float32))[jnp.arange(len(tokens)), tokens[::-1]].mean()

    return loss


def scan(layers, x, layer=layer, **options):
    return lax.scan(layer, x, layers, **options)[0]


def along(axis):
    return through(lambda layers, x: scan(jax.tree.map(lambda w: jnp.moveaxis(w, min(axis, w.ndim - 1), 0), layers), x))


def loop(layers, x):
    for w in layers:
        x, _ = layer(x, w)
    return x


scanned = through(lambda layers, x: scan(layers, x, jax.checkpoint(layer)))
unrolled = through(loop)
