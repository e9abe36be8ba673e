"""Times one AdamW step on a GPU, through each of our interfaces and each peer: `python -m benchmarks.gpu`.

Bytes moved are the least that each must move: weights and state read and written, and gradients read.
Peak memory counts weights, gradients and state too. It is the allocator's for torch, and XLA's plan for JAX.
"""

import argparse
import contextlib
import importlib.util
import itertools
import json
import math
import os
import subprocess
import sys
import threading
from collections.abc import Callable

from benchmarks import gpu_runners
from benchmarks.gpu_runners import FAMILIES
from benchmarks.speed_shapes import MODELS

LLAMA = "llama-7b"
SHAPES = {LLAMA: ([(4096, 4096)] * 4 + [(11008, 4096)] * 2 + [(4096, 11008)] + [(4096,)] * 2) * 2, **MODELS}
DTYPES = ("float32", "bfloat16")
SHARE_OF_COPY = 0.9
SPEED_UP = 1.5  # Over fused AdamW with float32 state.
READY = "ready"


def runners(family: str, dtype: str, is_main: bool) -> dict[str, Callable]:
    return {name: x for name, x in FAMILIES[family].runners.items() if gpu_runners.applies(name, dtype, is_main)}


def work(family: str, dtype: str, model: str, *, is_main: bool, tiny: bool) -> None:
    """Compiles while the other processes do, and then times when it is told that the GPU is its own."""
    shapes = [(32, 256), (256,)] if tiny else SHAPES[model]
    timers = {name: prepare(shapes, dtype) for name, prepare in runners(family, dtype, is_main).items()}
    print(READY, flush=True)
    input()
    for name, timer in timers.items():
        print(json.dumps({"name": name, "model": model, "dtype": dtype, **timer(1 if tiny else 10)}), flush=True)


def collect(jobs: list[tuple[str, str, str]], seconds: float) -> tuple[list[dict], set[str]]:
    """The rows that the processes give, and the families that failed or took too long to compile."""
    command = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--worker"]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    options["env"] = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen([*command, *job], **options)) for job in jobs]
        timers = [threading.Timer(seconds, process.kill) for process in processes]

        def wait(process: subprocess.Popen, timer: threading.Timer) -> None:
            timer.start()
            any(line.strip() == READY for line in process.stdout)
            timer.cancel()

        threads = [threading.Thread(target=wait, args=pair) for pair in zip(processes, timers)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        lines = [line for process in processes for line in process.communicate("\n")[0].splitlines()]
    failed = {family for (family, *_), process in zip(jobs, processes) if process.returncode}
    return [json.loads(line) for line in lines if line.startswith('{"name"')], failed


def report(rows: list[dict], copy: float) -> None:
    print("| Optimizer | Weights | ms per step | Bytes moved per weight | Of copy | Peak bytes per weight |")
    print("|---" * 6 + "|")
    for r in sorted(rows, key=lambda r: (r["dtype"] != "float32", r["seconds"])):
        share = r["moved"] * r["count"] / r["seconds"] / copy
        cells = f"{r['seconds'] * 1e3:.3f} | {r['moved']:.1f} | {share:.0%} | {r['peak']:.2f}"
        print(f"| {r['name']} | {r['dtype']} | {cells} |")


def judge(rows: list[dict], copy: float) -> None:
    for ours in (r for r in rows if r["name"] in gpu_runners.JUDGED):
        dtype = ours["dtype"]
        speed_ups = {r["name"]: r["seconds"] / ours["seconds"] for r in rows if r["dtype"] == dtype}
        # torch's fused AdamW gives 16-bit weights 16-bit state, so only Optax's is float32 there.
        targets = dict.fromkeys([gpu_runners.OPTAX, *[gpu_runners.FUSED] * (dtype == "float32")], SPEED_UP)
        targets |= {name: 1.0 for name in speed_ups if name.startswith(("bitsandbytes", "torchao", "FlashOptim"))}
        checks = [("of copy bandwidth", ours["moved"] * ours["count"] / ours["seconds"] / copy, SHARE_OF_COPY)]
        checks += [(f"times as fast as {n}", speed_ups[n], target) for n, target in targets.items() if n in speed_ups]
        for what, figure, target in checks:
            verdict = "met   " if figure >= target else "MISSED"
            print(f"{verdict} {ours['name']}, {dtype}: {figure:.2f} {what}; the target is {target}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument(
        "--models",
        nargs="+",
        choices=SHAPES,
        default=[LLAMA, "gpt2", "ragged", "small"],
        help="the first gets every row, and the others the main rows with bfloat16 weights",
    )
    parser.add_argument("--seconds", type=float, default=300, help="leave out what takes longer than this to compile")
    parser.add_argument("--tiny", action="store_true", help="rehearse on tiny arrays; the figures mean nothing")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return work(*args.worker, is_main=args.worker[2] == args.models[0], tiny=args.tiny)

    jobs = []
    for family in args.only:
        if absent := [name for name in FAMILIES[family].needs if not importlib.util.find_spec(name)]:
            print(f"Skipped {family}: {absent[0]} is not installed.", flush=True)
        else:
            cases = itertools.product(DTYPES, args.models)
            jobs += [
                (family, dtype, model) for dtype, model in cases if runners(family, dtype, model == args.models[0])
            ]
    rows, failed = collect(jobs, args.seconds)
    copy = max((r["moved"] * r["count"] / r["seconds"] for r in rows if r["name"].startswith("copy")), default=math.nan)
    print(f"A copy moves {copy / 1e9:.4g} GB/s.")
    for model in args.models:
        print(f"\n{model}\n")
        report([r for r in rows if r["model"] == model], copy)
    print()
    judge([r for r in rows if r["model"] == LLAMA], copy)
    if failed:
        sys.exit(f"Failed or ran out of time: {', '.join(sorted(failed))}.")


if __name__ == "__main__":
    main()
