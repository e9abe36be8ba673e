"""Equinox: a module trained with 4-bit AdamW."""

import equinox as eqx
import jax
import optax

import lowbit_optax as lowbit


class Model(eqx.Module):
    embed: eqx.nn.Embedding
    hidden: eqx.nn.Linear
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.embed = eqx.nn.Embedding(256, 64, key=keys[0])
        self.hidden = eqx.nn.Linear(64, 768, key=keys[1])
        self.head = eqx.nn.Linear(768, 256, key=keys[2])

    def __call__(self, token):
        return self.head(jax.nn.gelu(self.hidden(self.embed(token))))


tx = lowbit.adamw(3e-3, bits=4, full_precision="head/weight")


@eqx.filter_jit(donate="all")
def train_step(model, state):
    def loss(model):
        tokens = jax.numpy.arange(256)
        return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(tokens), tokens * 7 % 256).mean()

    value, grads = eqx.filter_value_and_grad(loss)(model)
    params, rest = eqx.partition(model, eqx.is_inexact_array)
    params, state = lowbit.step(tx, grads, state, params)
    return eqx.combine(params, rest), state, value


model = Model(jax.random.key(0))
state = tx.init(eqx.filter(model, eqx.is_inexact_array))
for _ in range(40):
    model, state, loss = train_step(model, state)
print(lowbit.summary(state))
print(f"loss {loss:.3f}")
