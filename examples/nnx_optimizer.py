"""Flax NNX: an nnx.Optimizer with 4-bit AdamW, sharded by the model's own metadata over all devices."""

import jax
import optax
from flax import nnx

import lowbit_optax as lowbit

by_columns = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))


class Model(nnx.Module):
    def __init__(self, rngs):
        self.embed = lowbit.nnx.StableEmbed(256, 64, rngs=rngs)
        self.hidden = nnx.Linear(64, 768, kernel_init=by_columns, rngs=rngs)
        self.head = nnx.Linear(768, 256, kernel_init=by_columns, rngs=rngs)

    def __call__(self, tokens):
        return self.head(nnx.gelu(self.hidden(self.embed(tokens))))


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, tokens):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens), tokens * 7 % 256).mean()

    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("model",), axis_types=(jax.sharding.AxisType.Auto,))):
    model = Model(nnx.Rngs(0))
    optimizer = lowbit.nnx.Optimizer(model, lowbit.adamw(3e-3, bits=4, full_precision="head/kernel"), wrt=nnx.Param)
    for _ in range(40):
        loss = train_step(model, optimizer, jax.numpy.arange(256)).block_until_ready()
print(lowbit.summary(optimizer.opt_state))
print(f"loss {loss:.3f}")
