"""Times `step()` on the CPU and measures peak process memory, against torch.optim, bitsandbytes and torchao.

    python -m benchmarks.torch_step [--workloads gpt2 small] [--optimizers lowbit8 torch ...]

Each pair runs in a process of its own, which imports only what that optimizer needs. The exit status says whether the
targets were met by the pairs that ran.
"""

import argparse
import importlib
import json
import resource
import statistics
import subprocess
import sys
import time

import torch


def gpt2(layers: int, width: int) -> list[tuple[int, ...]]:
    block = [(width,)] * 6 + [(3 * width,), (4 * width,)]
    block += [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    return [(50257, width), (1024, width), *block * layers, (width,), (width,)]


WORKLOADS = {
    "gpt2": gpt2(12, 768),
    "gpt2-medium": gpt2(24, 1024),
    "small": [(64,), (256,), (32, 32), (64, 64), (64, 128), (16, 3, 3, 3)] * 50,
}
OPTIMIZERS = {
    "lowbit8": ("lowbit_optax.torch", "AdamW", {}),
    "lowbit4": ("lowbit_optax.torch", "AdamW", {"bits": 4}),
    "torch": ("torch.optim", "AdamW", {}),
    "torch-fused": ("torch.optim", "AdamW", {"fused": True}),
    "bitsandbytes8": ("bitsandbytes.optim", "AdamW8bit", {}),
    "torchao8": ("torchao.optim", "AdamW8bit", {}),
    "torchao4": ("torchao.optim", "AdamW4bit", {}),
}
# Ours, the other, and how many times as fast ours must be.
SPEED_TARGETS = {
    "gpt2": [("lowbit8", "bitsandbytes8", 15), ("lowbit8", "torchao8", 15), ("lowbit4", "torchao4", 15)],
    "small": [("lowbit8", "torch", 1), ("lowbit4", "torch", 1)],
}
MEMORY_TARGET = 0.9  # the fall in peak memory against torch's default AdamW, over what the state saves


def state_bytes(state: object) -> int:
    if hasattr(state, "__tensor_flatten__"):
        return sum(getattr(state, name).nbytes for name in state.__tensor_flatten__()[0])
    if isinstance(state, dict):
        return sum(map(state_bytes, state.values()))
    return state.nbytes if isinstance(state, torch.Tensor) else 0


def measure(workload: str, name: str) -> dict[str, float]:
    module, kind, arguments = OPTIMIZERS[name]
    torch.manual_seed(0)
    params = [torch.nn.Parameter(torch.randn(shape)) for shape in WORKLOADS[workload]]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = getattr(importlib.import_module(module), kind)(params, lr=1e-3, **arguments)
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < 1:
        if workload == "small":  # Training makes new gradients for every step.
            for param in params:
                param.grad = param.grad.clone()
        start = time.perf_counter()
        optimizer.step()
        times.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "first": times[0],
        "step": statistics.median(times[1:]),
        "state": state_bytes(optimizer.state),
        "peak": peak,
    }


def report(workload: str, names: list[str]) -> bool:
    print(f"\n{workload:14}{'step, ms':>10}{'first, s':>10}{'state, MB':>11}{'peak, MB':>10}")
    results = {}
    for name in names:
        command = [sys.executable, "-m", __spec__.name, "--measure", workload, name]
        row = results[name] = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
        figures = f"{1e3 * row['step']:10.1f}{row['first']:10.1f}{row['state'] / 1e6:11.1f}{row['peak'] / 1e6:10.0f}"
        print(f"{name:14}{figures}", flush=True)
    met = []
    for ours, other, target in SPEED_TARGETS.get(workload, ()):
        if {ours, other} <= results.keys():
            ratio = results[other]["step"] / results[ours]["step"]
            met.append(ratio >= target)
            print(f"{ours} is {ratio:.1f} times as fast as {other} (target {target})")
    for ours in sorted(results.keys() & {"lowbit8", "lowbit4"}) if workload != "small" else ():
        for other in sorted(results.keys() & {"torch", "torch-fused"}):
            fall, saved = (results[other][key] - results[ours][key] for key in ("peak", "state"))
            met.append(other != "torch" or fall >= MEMORY_TARGET * saved)
            print(f"{ours} against {other}: the peak falls by {fall / saved:.0%} of what the state saves")
    return all(met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["gpt2", "small"])
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(*options.measure)))
    elif not all([report(workload, options.optimizers) for workload in options.workloads]):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
