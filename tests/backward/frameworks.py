"""One scanned model in each of linen, NNX and Equinox, as a loss and its parameters."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

DEPTH, WIDTH = 3, 128


def linen():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            init = nn.with_partitioning(nn.initializers.lecun_normal(), ("rows", None))
            return x + nn.tanh(nn.Dense(WIDTH, kernel_init=init)(nn.RMSNorm()(x))), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed = nn.Embed(40, WIDTH)
            # The second axis is MaxText's choice.
            options = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}, "length": DEPTH}
            layers = nn.scan(nn.remat(Layer), **options, metadata_params={nn.PARTITION_NAME: None})
            return jnp.square(embed.attend(layers()(embed(tokens), None)[0])).mean()

    return Model().apply, jax.jit(Model().init)(jax.random.key(0), jnp.arange(2))


def in_nnx():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(40, WIDTH, rngs=rngs)
            self.layers = nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)))(
                jax.random.split(rngs(), DEPTH)
            )

        def __call__(self, tokens):
            layers = nnx.scan(lambda x, layer: x + jnp.tanh(layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            return jnp.square(self.embed.attend(layers(self.embed(tokens), self.layers))).mean()

    graph, params = nnx.split(Model(nnx.Rngs(0)))
    return lambda params, tokens: nnx.merge(graph, params)(tokens), params


def equinox():
    keys = jax.random.split(jax.random.key(0), DEPTH)
    layers = eqx.filter_vmap(lambda key: eqx.nn.MLP(WIDTH, WIDTH, WIDTH, 1, jnp.tanh, key=key))(keys)
    params, (_, static) = eqx.partition((eqx.nn.Embedding(40, WIDTH, key=keys[0]), layers), eqx.is_array)

    def loss(params, tokens):
        def layer(x, weights):
            return x + jax.vmap(eqx.combine(weights, static))(x), None

        return jnp.square(jax.lax.scan(layer, params[0].weight[tokens], params[1])[0]).mean()

    return loss, params


FRAMEWORKS = {"linen": linen, "nnx": in_nnx, "equinox": equinox}
