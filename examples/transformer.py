"""A small byte-level language model in Flax, and the text to train it on."""

import codecs
import pathlib
from pydoc_data.topics import topics

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax

CONTEXT = 64


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        width = x.shape[-1]
        qkv = nn.Dense(3 * width, name="qkv")(nn.LayerNorm(name="attention_norm")(x))
        heads = (part.reshape(*x.shape[:2], -1, 64) for part in jnp.split(qkv, 3, -1))
        mixed = nn.dot_product_attention(*heads, mask=nn.make_causal_mask(x[..., 0]))
        x += nn.Dense(width, name="attention_out")(mixed.reshape(x.shape))
        hidden = nn.relu(nn.Dense(4 * width, name="up")(nn.LayerNorm(name="mlp_norm")(x)))
        return x + nn.Dense(width, name="down")(hidden)


class Transformer(nn.Module):
    width: int = 256
    layers: int = 2

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(256, self.width, name="embed")(tokens)
        x += nn.Embed(CONTEXT, self.width, name="position")(jnp.arange(tokens.shape[1]))
        for layer in range(self.layers):
            x = Block(name=f"block{layer}")(x)
        return nn.Dense(256, name="head")(nn.LayerNorm(name="norm")(x))

    def loss(self, params, batch):
        """Nats per byte."""
        logits = self.apply({"params": params}, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def read_text(path=None):
    """A text file's bytes as UTF-8 with plain newlines, or with no path Python's own documentation."""
    if path is None:
        text = "\n".join(topics.values())
    else:
        raw = pathlib.Path(path).read_bytes()
        is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{path} is not UTF-8 or UTF-16 text (see byte {error.start}). Save it as UTF-8."
            ) from None
        if "\0" in text:
            raise ValueError(f"{path} holds NUL bytes, so it is not plain text. Save it as UTF-8.")
    data = np.frombuffer(text.replace("\r\n", "\n").replace("\r", "\n").encode(), np.uint8)
    if len(data) < 20 * CONTEXT:
        raise ValueError(f"{path} has {len(data)} bytes of text, and training needs at least {20 * CONTEXT}.")
    return data


def batches(data, count, size, seed=0):
    """Random windows of the text, each a byte longer than the context."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        yield data[rng.integers(len(data) - CONTEXT, size=(size, 1)) + np.arange(CONTEXT + 1)].astype(np.int32)
