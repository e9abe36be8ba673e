"""The time and the peak memory of whole training steps on the default device, each way in its own process."""

import argparse
import concurrent.futures
import dataclasses
import multiprocessing
import os
import resource
import statistics
import subprocess
import time

import jax
import jax.numpy as jnp
import optax

from benchmarks.decoder import Decoder
from benchmarks.peak import WAYS

SMALL = Decoder(layers=24, width=512, hidden=1536, vocabulary=2048, head=64, dtype="float32")
MODELS = {"scanned": SMALL, "unrolled": dataclasses.replace(SMALL, axis=None), "7B": Decoder()}
DEFAULT_WAYS = [
    "step, 4 bits",
    "step_in_backward, 4 bits",
    "step, 4 bits, clipped",
    "step_in_backward, 4 bits, clipped",
]


def measure(model_name: str, way_name: str, tokens: int, steps: int) -> tuple[float, float]:
    """Seconds per step, and peak bytes per weight: a GPU's, or on the CPU what the arrays add to the process."""
    model, way = MODELS[model_name], WAYS[way_name]
    types, batch = jax.eval_shape(model.init, jax.random.key(0)), jnp.arange(tokens)[None]
    train_step = way.jitted(model).lower(types, jax.eval_shape(way.tx.init, types), batch).compile()
    before = _resident_bytes()
    # Random numbers would take temporaries of their own, and the values do not matter.
    params = jax.tree.map(lambda x: jnp.full(x.shape, 0.01, x.dtype), types)
    state, times = way.tx.init(params), []
    for _ in range(steps + 1):
        start = time.perf_counter()
        params, state, _ = jax.block_until_ready(train_step(params, state, batch))
        times.append(time.perf_counter() - start)
    on_gpu = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    peak = on_gpu or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return statistics.median(times[1:]), peak / optax.tree.size(types)


def _resident_bytes() -> int:
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[1]) * resource.getpagesize()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["scanned", "unrolled"])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=DEFAULT_WAYS, metavar="WAY")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--cap", type=float, help="the GiB of the first NVIDIA GPU that JAX may use")
    args = parser.parse_args()
    if args.cap:
        query = ["nvidia-smi", "--id=0", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(args.cap * 1024 / float(subprocess.check_output(query)))
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    print(
        "| Model | Way to train | Seconds per step | Tokens per second | Peak bytes per weight |\n|---|---|--:|--:|--:|"
    )
    for model in args.models:
        for way in args.ways:
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, peak = process.submit(measure, model, way, args.tokens, args.steps).result()
            print(f"| {model} | {way} | {seconds:.2f} | {args.tokens / seconds:.0f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
