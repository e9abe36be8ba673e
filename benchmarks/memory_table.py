"""AdamW's state per device for large models, from the shapes and shardings of the real state. Nothing is allocated.

Run as `python -m benchmarks.memory_table`.
"""

import math

import jax
import optax
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import lowbit_optax as lowbit

# Layers, width, width of the keys and values, width of the MLP, vocabulary, devices.
LLAMAS = {
    "7B": (32, 4096, 4096, 11008, 32000, 8),
    "70B": (80, 8192, 1024, 28672, 128256, 64),
    "405B": (126, 16384, 1024, 53248, 128256, 256),
}
OPTIMIZERS = {
    "32 bits": lowbit.adamw(1e-3, bits=32),
    "8 bits": lowbit.adamw(1e-3),
    "4 bits": lowbit.adamw(1e-3, bits=4),
    "4 + 2 bits": lowbit.adamw(1e-3, bits={"mu": 4, "nu": 2}),
    "8 bits, residual8": lowbit.adamw(1e-3, weight_rounding="residual8"),
}


def llama(layers, width, shared, hidden, vocabulary):
    layer = [(width, width), (width, shared), (width, hidden), (width,)] * 2 + [(hidden, width)]
    return [
        jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(vocabulary, width)] * 2 + layer * layers + [(width,)]
    ]


def main():
    print(f"| Model | Devices | {' | '.join(OPTIMIZERS)} |\n|---|--:|{'--:|' * len(OPTIMIZERS)}")
    for name, (*sizes, devices) in LLAMAS.items():
        params, cells = llama(*sizes), []
        by_rows = NamedSharding(AbstractMesh((devices,), ("fsdp",), (AxisType.Auto,)), jax.P("fsdp"))
        for tx in OPTIMIZERS.values():
            arrays, shardings = jax.eval_shape(tx.init, params), lowbit.state_shardings(tx, params, by_rows)
            shards = jax.tree.map(lambda x, s: math.prod(s.shard_shape(x.shape)) * x.dtype.itemsize, arrays, shardings)
            cells.append(f"{sum(jax.tree.leaves(shards)) / 1e9:.2f}")
        print(f"| {name} ({optax.tree.size(params) / 1e9:.1f}B weights) | {devices} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
