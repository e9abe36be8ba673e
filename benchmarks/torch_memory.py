"""The peak memory of a whole training step in torch, and of loading a checkpoint, on the CPU under Linux.

    python -m benchmarks.torch_memory [--dtype bfloat16] [--layers 12] [--tokens 64]

Each way to train runs in a process of its own. Its peak is the rise of the resident memory above that of the process
without the model, once everything has been compiled. Times are over the ordinary loop's, taken in turns with it.
glibc keeps freed blocks of up to 32 MB, which adds to every peak. MALLOC_MMAP_THRESHOLD_=131072 makes it return them.
"""

import argparse
import contextlib
import ctypes
import gc
import importlib
import json
import math
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile
import time

import torch

import lowbit_optax.torch as lowbit

# The optimizer's bits, the backward passes in a step, and the accumulators' bits. None is the ordinary loop, and 0
# steps during backward with no accumulator. Steps of more than one pass are clipped.
WAYS = {
    "torch's fused AdamW": (None, 1, None),
    "8 bits": (8, 1, None),
    "8 bits, in backward": (8, 1, 0),
    "4 bits, in backward": (4, 1, 0),
    "8 bits, 4 passes, clipped": (8, 4, None),
    "8 bits, 16-bit accumulators": (8, 4, 16),
    "8 bits, 8-bit accumulators": (8, 4, 8),
    "4 bits, 8-bit accumulators": (4, 4, 8),
}
SOURCES = {
    "torch": "torch.optim.AdamW",
    "bitsandbytes": "bitsandbytes.optim.AdamW8bit",
    "lowbit": "lowbit_optax.torch.AdamW",
}
WIDTH = 1024


def status(name: str) -> int:
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", pathlib.Path("/proc/self/status").read_text())[1])


def restart_peak() -> int:
    """Returns the resident bytes, which are the peak from now on."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    return status("VmRSS")


def load_peak(source: str, path: pathlib.Path, shape: tuple[int, int] = (4096, 2048)) -> float:
    """The bytes per weight that loading one large weight's state and the first step take, the file's included."""
    weight = torch.nn.Parameter(torch.ones(shape))
    weight.grad = torch.randn(shape)
    module, _, name = SOURCES[source].rpartition(".")
    optimizer = getattr(importlib.import_module(module), name)([weight])
    optimizer.step()
    torch.save(optimizer.state_dict(), path)
    for _ in range(2):  # The first time compiles.
        optimizer = lowbit.AdamW([weight])
        before = restart_peak()
        optimizer.load_state_dict(lowbit.load(path))
        optimizer.step()
    return (status("VmHWM") - before) / weight.numel()


def network(layers: int, dtype: torch.dtype) -> torch.nn.Module:
    def layer() -> list[torch.nn.Module]:
        up, down = torch.nn.Linear(WIDTH, 4 * WIDTH, dtype=dtype), torch.nn.Linear(4 * WIDTH, WIDTH, dtype=dtype)
        return [torch.nn.LayerNorm(WIDTH, dtype=dtype), up, torch.nn.GELU(), down]

    return torch.nn.Sequential(*(module for _ in range(layers) for module in layer()))


def train_step(model, optimizer, inputs: torch.Tensor, passes: int, accumulators: int | None) -> float:
    """Returns its seconds."""
    start, hooks = time.perf_counter(), contextlib.nullcontext()
    if accumulators is not None:
        hooks = optimizer.step_in_backward(**{"max_grad_norm": 1.0, "bits": accumulators} if accumulators else {})
    with hooks:
        for _ in range(passes):
            model(inputs).float().square().mean().backward()
        if passes > 1 and accumulators is None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - start


def measure(way: str, layers: int, tokens: int, dtype: torch.dtype, turns: int) -> dict[str, float]:
    bits, passes, accumulators = WAYS[way]
    inputs = torch.randn(tokens, WIDTH, dtype=dtype)

    def start(layers: int) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
        model = network(layers, dtype)
        kind, options = (lowbit.AdamW, {"bits": bits}) if bits else (torch.optim.AdamW, {"fused": True})
        return model, kind(model.parameters(), 1e-4, **options)

    train_step(*start(1), inputs, passes, accumulators)
    before = restart_peak()
    model, optimizer = start(layers)
    for _ in range(2):
        train_step(model, optimizer, inputs, passes, accumulators)
    peak = (status("VmHWM") - before) / sum(param.numel() for param in model.parameters())
    ratios = [
        train_step(model, optimizer, inputs, passes, accumulators) / train_step(model, optimizer, inputs, passes, None)
        for _ in range(0 if accumulators is None else turns)
    ]
    return {"peak": peak, "time": statistics.median(ratios or [math.nan])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--layers", type=int, default=12, help="of 8.4M weights each")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--measure", choices=WAYS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.measure, args.layers, args.tokens, getattr(torch, args.dtype), args.turns)))
        return
    print(f"{'':30}{'peak, bytes per weight':>24}{'time':>7}")
    for way in WAYS:
        row = json.loads(
            subprocess.check_output([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--measure", way])
        )
        ratio = "" if math.isnan(row["time"]) else f"{row['time']:7.2f}"
        print(f"{way:30}{row['peak']:24.1f}{ratio}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for source in SOURCES:
            print(f"{f'loading from {source}':30}{load_peak(source, pathlib.Path(folder, source)):24.1f}")


if __name__ == "__main__":
    main()
