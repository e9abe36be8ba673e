"""Trains a language model of 33M weights on 105M tokens with each optimizer state, on a GPU and with no download."""

import argparse
import time

import torch

from benchmarks import training, workloads

LONG = workloads.byte_pretraining(batch=128, length=256, width=512, layers=10, size=110_000_000)
TINY = workloads.byte_pretraining(batch=2, length=8, width=64, layers=1, size=100_000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", nargs="+", choices=training.OPTIMIZERS, default=training.OPTIMIZERS)
    parser.add_argument("--rate", type=float, default=2e-3)
    parser.add_argument("--b1", type=float, default=0.9)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--tiny", action="store_true", help="a few steps of a small model on the CPU, to try it out")
    args = parser.parse_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("torch finds no GPU. --tiny runs without one.")
    workload, steps, device = (TINY, 4, "cpu") if args.tiny else (LONG, 3200, "cuda")
    setting, start = training.Setting(args.rate, args.b1), time.monotonic()
    torch.compiler.set_stance("force_eager" if args.tiny else "default")
    training.report("bytes", training.Task(workload, steps, args.seeds, setting, device=device), setting, args.states)
    print(f"\n{time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
