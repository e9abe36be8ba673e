"""Flax linen: a TrainState with 4-bit AdamW, sharded by the model's own partitioning over all devices."""

import flax.linen as nn
import jax
import optax

import lowbit_optax as lowbit
from lowbit_optax.flax import TrainState

by_columns = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = lowbit.flax.StableEmbed(256, 64, name="embed")(tokens)
        x = nn.gelu(nn.Dense(768, kernel_init=by_columns, name="hidden")(x))
        return nn.Dense(256, kernel_init=by_columns, name="head")(x)


model, tx = Model(), lowbit.adamw(3e-3, bits=4, full_precision="head/kernel")
tokens = jax.numpy.arange(256)
mesh = jax.make_mesh((jax.device_count(),), ("model",), axis_types=(jax.sharding.AxisType.Auto,))


def create():
    return TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), tokens)["params"], tx=tx)


@jax.jit(donate_argnums=0)
def train_step(state):
    def loss(params):
        logits = state.apply_fn({"params": params}, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens * 7 % 256).mean()

    value, grads = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=grads), value


state = jax.jit(create, out_shardings=nn.get_sharding(jax.eval_shape(create), mesh))()
for _ in range(40):
    state, loss = jax.block_until_ready(train_step(state))
print(lowbit.summary(state.opt_state))
print(f"loss {loss:.3f}")
