"""Flax linen: a scanned model with bfloat16 weights and clipped 4-bit AdamW, stepped inside its backward pass."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import lowbit_optax as lowbit


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(256, param_dtype=jnp.bfloat16)(nn.gelu(nn.RMSNorm()(x))), None


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(32, 256, param_dtype=jnp.bfloat16)
        # Without `remat`, the activations would soon outweigh what is saved.
        layers = nn.scan(nn.remat(Layer), variable_axes={"params": 0}, split_rngs={"params": True}, length=24)
        x, _ = layers(name="layers")(embed(tokens).astype(jnp.float32), None)
        return embed.attend(nn.RMSNorm()(x))


def loss_of(params, tokens):
    logits = Model().apply(params, tokens).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens * 7 % 32).mean()


def ordinary_step(params, state, tokens):
    value, grads = jax.value_and_grad(loss_of)(params, tokens)
    return *lowbit.step(tx, grads, state, params), value


tx = optax.chain(optax.clip_by_global_norm(1.0), lowbit.adamw(1e-3, bits=4))
tokens = jnp.arange(16)
params = jax.jit(Model().init)(jax.random.key(0), tokens)
state = tx.init(params)

held = {}
for name, function in {"step": ordinary_step, "step_in_backward": lowbit.step_in_backward(loss_of, tx)}.items():
    train_step = jax.jit(function, donate_argnums=(0, 1)).lower(params, state, tokens).compile()
    held[name] = train_step.memory_analysis().temp_size_in_bytes / optax.tree.size(params)
    print(f"{name} holds {held[name]:.2f} bytes per weight beside the weights and the state")

for _ in range(25):
    params, state, loss = train_step(params, state, tokens)
print(f"loss {loss:.3f}")
