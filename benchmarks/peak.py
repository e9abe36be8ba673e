"""The peak bytes per weight of a whole training step, for each way to train a decoder of a given size.

It is XLA's plan for a described H100. Nothing is allocated, and no GPU is needed.
"""

import argparse
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import optax

import lowbit_optax as lowbit
from benchmarks import gpu_offline
from benchmarks.decoder import Decoder


def through_update(loss, tx):
    def train_step(params, state, tokens):
        value, grads = jax.value_and_grad(loss)(params, tokens)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return train_step


def through_step(loss, tx):
    def train_step(params, state, tokens):
        value, grads = jax.value_and_grad(loss)(params, tokens)
        return *lowbit.step(tx, grads, state, params), value

    return train_step


class Way(NamedTuple):
    train: Callable
    tx: optax.GradientTransformation
    dtype: str = "bfloat16"

    def jitted(self, model: Decoder):
        return jax.jit(self.train(model.loss, self.tx), donate_argnums=(0, 1))


def clipped(tx):
    return optax.chain(optax.clip_by_global_norm(1.0), tx)


def adamw(bits=8, **options):
    return lowbit.adamw(1e-4, bits=bits, **options)


in_backward = lowbit.step_in_backward
WAYS = {
    "optax.adamw, clipped, float32 weights": Way(through_update, clipped(optax.adamw(1e-4)), "float32"),
    "update, 8 bits, clipped": Way(through_update, clipped(adamw())),
    "update, 8 bits, apply_if_finite": Way(through_update, optax.apply_if_finite(clipped(adamw()), 9)),
    "step, 8 bits, clipped": Way(through_step, clipped(adamw())),
    "step, 4 bits": Way(through_step, adamw(4)),
    "step, 4 bits, clipped": Way(through_step, clipped(adamw(4))),
    "step, rank1": Way(through_step, adamw("rank1")),
    "step, factored": Way(through_step, adamw("factored")),
    "step, 8 bits, plain XLA": Way(through_step, adamw(implementation="xla")),
    "step, 8 bits, apply_if_finite": Way(through_step, optax.apply_if_finite(clipped(adamw()), 9)),
    "step, 8 bits, MultiSteps outside": Way(through_step, optax.MultiSteps(clipped(adamw()), 8)),
    "step, 8 bits, MultiSteps inside": Way(
        through_step, lowbit.quantize(optax.MultiSteps(clipped(optax.adamw(1e-4)), 8))
    ),
    "step, 8 bits, accumulate at 16": Way(through_step, lowbit.accumulate(clipped(adamw()), 8)),
    "step_in_backward, 8 bits, clipped": Way(in_backward, clipped(adamw())),
    "step_in_backward, 4 bits": Way(in_backward, adamw(4)),
    "step_in_backward, 4 bits, clipped": Way(in_backward, clipped(adamw(4))),
    "step_in_backward, 4 bits, apply_if_finite": Way(in_backward, optax.apply_if_finite(clipped(adamw(4)), 9)),
    "step_in_backward, 4 bits, accumulate at 8": Way(in_backward, lowbit.accumulate(clipped(adamw(4)), 8, bits=8)),
}


def peak(way: Way, model: Decoder, tokens: int) -> float:
    """Bytes on the device per weight: the arguments, the results that do not replace one, and the temporaries."""
    model = dataclasses.replace(model, dtype=way.dtype)
    params = jax.eval_shape(model.init, jax.random.key(0))
    arguments = params, jax.eval_shape(way.tx.init, params), jax.ShapeDtypeStruct((1, tokens), "int32")
    with jax.default_device(gpu_offline.devices("sm_90")[0]):  # Or the step would get the help that a CPU needs.
        sizes = way.jitted(model).lower(*gpu_offline.described(arguments)).compile().memory_analysis()
    total = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return (total + sizes.temp_size_in_bytes) / optax.tree.size(params)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("layers", "width", "hidden", "vocabulary", "head", "axis"):
        parser.add_argument(f"--{name}", type=int, default=getattr(Decoder, name))
    parser.add_argument("--unrolled", action="store_const", const=None, dest="axis", help="in place of a scan")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--only", nargs="+", default=[""], help="the ways whose names hold one of these texts")
    sizes = vars(parser.parse_args())
    tokens, only = sizes.pop("tokens"), sizes.pop("only")
    model = Decoder(**sizes)
    if fault := gpu_offline.missing():
        parser.error(f"Cannot compile for a GPU: {fault}.")
    weights = optax.tree.size(jax.eval_shape(model.init, jax.random.key(0)))
    print(f"{weights:,} weights, {tokens} tokens\n\n| Way to train | Bytes per weight | GiB |\n|---|--:|--:|")
    for name, way in WAYS.items():
        if any(text in name for text in only):
            size = peak(way, model, tokens)
            print(f"| {name} | {size:.2f} | {size * weights / 2**30:.1f} |", flush=True)


if __name__ == "__main__":
    main()
