"""Times one AdamW step on Llama-7B's layer shapes, for each GPU back end and each peer: `python -m benchmarks.gpu`.

Bytes moved are the least that each must move: weights and state read and written, and gradients read.
Peak memory counts weights, gradients and state too. It is the allocator's for torch, and XLA's plan for JAX.
"""

import argparse
import functools
import gc
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

LAYER = [(4096, 4096)] * 4 + [(11008, 4096)] * 2 + [(4096, 11008)] + [(4096,)] * 2
TINY = [(32, 256), (256,)]
DTYPES = ("float32", "bfloat16")
# Each family runs in a process of its own, with the packages that it needs. The slowest to compile come last.
FAMILIES = {
    "torch": ["torch"],
    "pallas": ["jax"],
    "optax": ["optax"],
    "bitsandbytes": ["torch", "bitsandbytes"],
    "triton": ["jax_triton"],
    "xla": ["jax"],
    "torchao": ["torch", "torchao"],
}
SHARE_OF_COPY = 0.9
SPEED_UPS = {"float32": 1.5, "bfloat16": 1.9}  # Over fused AdamW with float32 state.


def seconds(step: Callable[[], object], wait: Callable[[], object], steps: int) -> float:
    """The median over five runs of the time per step. Steps are queued back to back, as they are in training."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(steps):
            step()
        wait()
        times.append((time.perf_counter() - start) / steps)
    return statistics.median(times[1:])


def row(name: str, dtype: str, time: float, weights: int, state: int, peak: int | None) -> dict:
    return {"name": name, "dtype": dtype, "seconds": time, "moved": 3 * weights + 2 * state, "peak": peak}


def jax_rows(family: str, shapes: list, steps: int) -> Iterator[dict]:
    import jax
    import jax.numpy as jnp
    import optax

    import lowbit_optax as lowbit
    from benchmarks.gpu_code import stepper

    def size(tree) -> int:
        return sum(x.nbytes for x in jax.tree.leaves(tree))

    def measure(name: str, tx, dtype: str) -> dict:
        params, grads = ([jax.random.normal(jax.random.key(seed), shape, dtype) for shape in shapes] for seed in (0, 1))
        # Optax's state takes its type from these.
        carry = [params, jax.jit(tx.init)([x.astype(jnp.float32) for x in params] if family == "optax" else params)]
        weights, state = map(size, carry)
        compiled = stepper(tx).lower(*carry, grads).compile()
        plan = compiled.memory_analysis()
        peak = plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes

        def step() -> None:
            carry[:] = compiled(*carry, grads)

        time = seconds(step, lambda: jax.block_until_ready(carry), steps)
        return row(name, dtype, time, weights, state, peak - plan.alias_size_in_bytes)

    if family == "optax":
        yield copy_row("jax", shapes, steps)
    for dtype in DTYPES:
        if family == "optax":
            yield measure("optax.adamw, float32 state", optax.adamw(1e-4), dtype)
        else:
            for bits in (8, 4):
                yield measure(
                    f"lowbit {family}, {bits}-bit", lowbit.adamw(1e-4, bits=bits, implementation=family), dtype
                )


def torch_rows(family: str, shapes: list, steps: int) -> Iterator[dict]:
    import torch

    on_gpu = torch.cuda.is_available()
    device, wait = ("cuda", torch.cuda.synchronize) if on_gpu else ("cpu", lambda: None)
    if family == "torch":
        yield copy_row("torch", shapes, steps)
        optimizers = {"torch fused AdamW": functools.partial(torch.optim.AdamW, fused=True)}
    elif family == "bitsandbytes":
        optimizers = {"bitsandbytes AdamW8bit": importlib.import_module("bitsandbytes.optim").AdamW8bit}
    else:
        module = importlib.import_module("torchao.optim")
        optimizers = {"torchao AdamW8bit": module.AdamW8bit, "torchao AdamW4bit": module.AdamW4bit}

    def size(x) -> int:
        if hasattr(x, "__tensor_flatten__"):  # torchao's codes and scales
            return sum(size(getattr(x, name)) for name in x.__tensor_flatten__()[0])
        return x.nbytes if isinstance(x, torch.Tensor) else 0

    def measure(name: str, make: Callable, dtype: str) -> dict:
        params = [
            torch.randn(shape, dtype=getattr(torch, dtype), device=device, requires_grad=True) for shape in shapes
        ]
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer = make(params, lr=1e-4)
        optimizer.step()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        time = seconds(optimizer.step, wait, steps)
        state = sum(size(x) for entry in optimizer.state.values() for x in entry.values())
        return row(
            name, dtype, time, sum(map(size, params)), state, torch.cuda.max_memory_allocated() if on_gpu else None
        )

    for dtype in DTYPES:
        for name, make in optimizers.items():
            yield measure(name, make, dtype)
            gc.collect()


def copy_row(library: str, shapes: list, steps: int) -> dict:
    """Copies as many float32s as there are weights."""
    count = sum(map(math.prod, shapes))
    if library == "torch":
        import torch

        on_gpu = torch.cuda.is_available()
        source, target = torch.ones(2, count, device="cuda" if on_gpu else "cpu")
        time = seconds(lambda: target.copy_(source), torch.cuda.synchronize if on_gpu else lambda: None, steps)
    else:
        import jax

        carry, negate = [jax.numpy.ones(count)], jax.jit(jax.numpy.negative, donate_argnums=0)
        time = seconds(lambda: carry.append(negate(carry.pop())), lambda: carry[0].block_until_ready(), steps)
    return {"name": f"copy, {library}", "dtype": "float32", "seconds": time, "moved": 8 * count, "peak": None}


def collect(family: str, limit: float) -> tuple[list[dict], bool]:
    """The rows that a family's process gives within the limit, and whether it gave them all."""
    command = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--worker", family]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    try:
        process = subprocess.run(command, stdout=subprocess.PIPE, env=environment, timeout=max(limit, 1))
        output, finished = process.stdout, process.returncode == 0
    except subprocess.TimeoutExpired as late:
        output, finished = late.stdout or b"", False
    return [json.loads(line) for line in output.splitlines() if line.startswith(b'{"name"')], finished


def report(rows: list[dict], count: int) -> None:
    copy = max((r["moved"] / r["seconds"] for r in rows if r["name"].startswith("copy")), default=math.nan)
    print("| Optimizer | Weights | ms per step | Bytes moved per weight | GB/s | Of copy | Peak bytes per weight |")
    print("|---" * 7 + "|")
    for r in sorted(rows, key=lambda r: (r["dtype"] != "float32", r["seconds"])):
        rate, peak = r["moved"] / r["seconds"], f"{r['peak'] / count:.2f}" if r["peak"] else ""
        cells = f"{r['seconds'] * 1e3:.3f} | {r['moved'] / count:.1f} | {rate / 1e9:.4g} | {rate / copy:.0%} | {peak}"
        print(f"| {r['name']} | {r['dtype']} | {cells} |")

    for ours in (r for r in rows if r["name"] == "lowbit pallas, 8-bit"):
        dtype = ours["dtype"]
        speed_ups = {r["name"]: r["seconds"] / ours["seconds"] for r in rows if r["dtype"] == dtype}
        # torch's fused AdamW gives 16-bit weights 16-bit state, so only Optax's is float32 there.
        fused = ["optax.adamw, float32 state", *["torch fused AdamW"] * (dtype == "float32")]
        targets = dict.fromkeys(fused, SPEED_UPS[dtype])
        targets |= {name: 1.0 for name in speed_ups if name.startswith(("bitsandbytes", "torchao"))}
        checks = [("of copy bandwidth", ours["moved"] / ours["seconds"] / copy, SHARE_OF_COPY)]
        checks += [(f"times as fast as {n}", speed_ups[n], target) for n, target in targets.items() if n in speed_ups]
        for what, figure, target in checks:
            verdict = "met   " if figure >= target else "MISSED"
            print(f"{verdict} {dtype} weights: {figure:.2f} {what}; the target is {target}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=260, help="stop after this long, and report what there is")
    parser.add_argument("--tiny", action="store_true", help="rehearse on tiny arrays; the figures mean nothing")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    shapes, steps = (TINY, 1) if args.tiny else (LAYER * args.layers, 10)
    if args.worker:
        for result in (torch_rows if "torch" in FAMILIES[args.worker] else jax_rows)(args.worker, shapes, steps):
            print(json.dumps(result), flush=True)
        return

    rows, failed, deadline = [], [], time.monotonic() + args.seconds
    for family in args.only:
        if absent := [name for name in FAMILIES[family] if not importlib.util.find_spec(name)]:
            print(f"Skipped {family}: {absent[0]} is not installed.", flush=True)
            continue
        results, finished = collect(family, deadline - time.monotonic())
        rows += results
        failed += [] if finished else [family]
    report(rows, sum(map(math.prod, shapes)))
    if failed:
        sys.exit(f"Failed or ran out of time: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
