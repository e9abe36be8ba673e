"""AdamW's state per device for large models in MaxText's layouts, from the real state's shapes and shardings.

Nothing is allocated. Run as `python -m benchmarks.memory_table`; `--all` lists every mesh from 8 to 512 devices.
"""

import argparse
import math
from collections.abc import Iterator
from typing import NamedTuple

import flax.linen as nn
import jax
import optax
from jax.sharding import AbstractMesh, AxisType

import lowbit_optax as lowbit

RULES = (("embed", "fsdp"), *((name, "tensor") for name in ("mlp", "heads", "kv_heads", "vocab", "norm")))


class Model(NamedTuple):
    """A decoder's sizes."""

    layers: int
    embed: int
    heads: int
    kv_heads: int
    kv: int
    mlp: int
    vocab: int
    exp: int = 0
    tied: bool = False

    def params(self) -> dict[str, nn.LogicallyPartitioned]:
        """The shapes and logical axes of its weights. Layers are stacked along the second axis."""
        axes = {
            "embedding": "vocab embed",
            "query": "embed layers heads kv",
            "out": "heads layers kv embed",
            "final_norm": "norm",
        }
        axes |= dict.fromkeys(("key", "value"), "embed layers kv_heads kv")
        axes |= dict.fromkeys(("attention_norm", "mlp_norm"), "norm layers")
        axes |= dict.fromkeys(("wi_0", "wi_1"), "exp layers embed mlp" if self.exp else "embed layers mlp")
        axes["wo"] = "exp layers mlp embed" if self.exp else "mlp layers embed"
        axes |= {"router": "embed layers exp"} if self.exp else {}
        axes |= {} if self.tied else {"logits": "embed vocab"}
        sizes = self._asdict() | {"norm": self.embed}
        return {
            path: nn.LogicallyPartitioned(
                jax.ShapeDtypeStruct([sizes[name] for name in names.split()], "float32"), tuple(names.split())
            )
            for path, names in axes.items()
        }

    def meshes(self) -> Iterator[AbstractMesh]:
        """Those that its weights allow, with FSDP alone and with as much tensor parallelism as fits, up to 8."""
        for devices in (2**power for power in range(3, 10)):
            for tensor in (1, math.gcd(self.kv_heads, 8, devices // 2)):
                if self.embed % (devices // tensor) == 0:
                    yield make_mesh(devices // tensor, tensor)


MODELS = {
    "Llama 8B": Model(32, 4096, 32, 8, 128, 14336, 128256),
    "Llama 70B": Model(80, 8192, 64, 8, 128, 28672, 128256),
    "Llama 405B": Model(126, 16384, 128, 8, 128, 53248, 128256),
    "Qwen3 32B": Model(64, 5120, 64, 8, 128, 25600, 151936),
    "Gemma 2 2B": Model(26, 2304, 8, 4, 256, 9216, 256128, tied=True),
    "Gemma 2 27B": Model(46, 4608, 32, 16, 128, 36864, 256128, tied=True),
    "Mixtral 8x7B": Model(32, 4096, 32, 8, 128, 14336, 32000, exp=8),
    "Qwen3 30B-A3B": Model(48, 2048, 32, 4, 128, 768, 151936, exp=128),
}
# The model, and the sizes of its mesh's axes.
SHOWN = [
    ("Llama 8B", 8, 1),
    ("Llama 8B", 512, 1),
    ("Llama 70B", 64, 1),
    ("Llama 70B", 64, 8),
    ("Llama 70B", 512, 1),
    ("Llama 405B", 256, 1),
    ("Qwen3 32B", 64, 1),
    ("Gemma 2 27B", 16, 4),
    ("Mixtral 8x7B", 256, 1),
]
OPTIMIZERS = {"Optax": optax.adamw(1e-3), "8 bits": lowbit.adamw(1e-3), "4 bits": lowbit.adamw(1e-3, bits=4)}


def make_mesh(fsdp: int, tensor: int, axis_type: AxisType = AxisType.Auto) -> AbstractMesh:
    return AbstractMesh((fsdp, tensor), ("fsdp", "tensor"), (axis_type,) * 2)


def by_state_shardings(tx: optax.GradientTransformation, model: Model, mesh: AbstractMesh) -> lowbit.Summary:
    params = model.params()
    shardings = nn.logical_to_mesh_sharding(nn.get_partition_spec(params), mesh, RULES)
    params = nn.unbox(params)
    return lowbit.summary(jax.eval_shape(tx.init, params), lowbit.state_shardings(tx, params, shardings))


def by_axis_names(tx: optax.GradientTransformation, model: Model, mesh: AbstractMesh) -> lowbit.Summary:
    with jax.sharding.use_abstract_mesh(mesh), nn.logical_axis_rules(RULES):
        state = jax.eval_shape(lambda params: tx.init(params), model.params())
    return lowbit.summary(state, nn.logical_to_mesh_sharding(nn.get_partition_spec(state), mesh, RULES))


def bits_per_weight(summary: lowbit.Summary, mesh: AbstractMesh) -> float:
    """Of all the devices together, so that every copy counts."""
    return 8 * summary.device_bytes * mesh.size / summary.weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true")
    rows = [(name, make_mesh(*sizes)) for name, *sizes in SHOWN]
    if parser.parse_args().all:
        rows = [(name, mesh) for name, model in MODELS.items() for mesh in model.meshes()]
    ours = list(OPTIMIZERS)[1:]
    print(f"| Model | FSDP x tensor | {' | '.join([*OPTIMIZERS, *(f'{x}, by names' for x in ours)])} |")
    print(f"|---|{'--:|' * (1 + len(OPTIMIZERS) + len(ours))}")
    for name, mesh in rows:
        summaries = [by_state_shardings(tx, MODELS[name], mesh) for tx in OPTIMIZERS.values()]
        summaries += [by_axis_names(OPTIMIZERS[x], MODELS[name], mesh) for x in ours]
        cells = [
            f"{x.device_bytes / 1e9:.2f}" + (f" ({bits_per_weight(x, mesh):.1f})" if x.weights else "")
            for x in summaries
        ]
        print(f"| {name} | {' x '.join(map(str, mesh.axis_sizes))} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
