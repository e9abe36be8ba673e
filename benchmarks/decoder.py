"""A Llama-style decoder in plain JAX, with its layers stacked under `lax.scan` or unrolled."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax import lax


@dataclasses.dataclass(frozen=True)
class Decoder:
    """The defaults are Llama-7B's sizes. `axis` is that of the layers in each stack, or None for unrolled layers."""

    layers: int = 32
    width: int = 4096
    hidden: int = 11008
    vocabulary: int = 32000
    head: int = 128
    axis: int | None = 0
    dtype: str = "bfloat16"

    def init(self, key: jax.Array) -> dict:
        width, keys = self.width, iter(jax.random.split(key, 2 + 9 * self.layers))
        shapes = dict.fromkeys("qkvo", (width, width)) | dict.fromkeys(("norm1", "norm2"), (width,))
        shapes |= {"gate": (width, self.hidden), "up": (width, self.hidden), "down": (self.hidden, width)}

        def draw(shape):
            return 0.02 * jax.random.normal(next(keys), shape, self.dtype)

        if self.axis is None:
            layers = [{name: draw(shape) for name, shape in shapes.items()} for _ in range(self.layers)]
        else:
            layers = {name: draw((*s[: self._axis(s)], self.layers, *s[self._axis(s) :])) for name, s in shapes.items()}
        return {"embed": draw((self.vocabulary, width)), "layers": layers, "out": draw((width, self.vocabulary))}

    def loss(self, params: dict, tokens: jax.Array) -> jax.Array:
        x, layer = params["embed"][tokens], jax.checkpoint(self._layer)
        if self.axis is None:
            for weights in params["layers"]:
                x, _ = layer(x, weights)
        else:
            stacks = jax.tree.map(lambda w: jnp.moveaxis(w, self._axis(w.shape[1:]), 0), params["layers"])
            x, _ = lax.scan(layer, x, stacks)
        logits = (_norm(x, 0) @ params["out"]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(tokens, -1, -1)).mean()

    def _axis(self, shape: tuple[int, ...]) -> int:
        return self.axis if len(shape) > 1 else 0

    def _layer(self, x: jax.Array, w: dict) -> tuple[jax.Array, None]:
        h = _norm(x, w["norm1"])
        q, k, v = ((h @ w[name]).reshape(*x.shape[:-1], -1, self.head) for name in "qkv")
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w["o"]
        h = _norm(x, w["norm2"])
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], None


def _norm(x: jax.Array, gain: jax.Array | int) -> jax.Array:
    scale = lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True) + 1e-6)
    return (x * scale).astype(x.dtype) * (1 + gain)
