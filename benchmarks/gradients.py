"""Gradients recorded from float32 AdamW training, and cached under out/."""

from pathlib import Path

import numpy as np
import torch
from tqdm import trange

from benchmarks import workloads

CACHE = Path(__file__).parent.parent / "out" / "gradients"
STEPS = 1200  # Longer than the 1,000 steps that b2 = 0.999 remembers.
SAMPLE = 12288  # Elements kept of each tensor.

# The workload, the learning rate and the tensors to keep.
RUNS = {
    "scratch": (
        workloads.pretraining(batch=16, length=64, width=128),
        2e-3,
        ["embed", "head", "blocks.0.qkv", "blocks.1.proj", "blocks.0.up", "blocks.1.down"],
    ),
    "distilgpt2": (
        workloads.finetuning(batch=2, length=48),
        5e-5,
        ["wte", "h.0.attn.c_attn", "h.2.attn.c_proj", "h.3.mlp.c_fc", "h.4.attn.c_attn", "h.5.mlp.c_proj"],
    ),
}


def sample(layer: torch.nn.Module) -> np.ndarray:
    """Evenly spaced runs of 256 consecutive elements, which keep every library's blocks as they are."""
    # Flax and GPT-2 keep a matrix as (inputs, outputs). That is the harder layout: a block spans many tokens.
    matrix = layer.weight.grad.T if isinstance(layer, torch.nn.Linear) else layer.weight.grad
    runs = matrix.reshape(-1, 256)
    return runs[torch.linspace(0, len(runs) - 1, SAMPLE // 256).long()].numpy()


def record(run: str) -> dict[str, np.ndarray]:
    workload, rate, names = RUNS[run]
    torch.manual_seed(0)
    model, rng = workload.model(), torch.Generator().manual_seed(0)
    layers = {name: model.get_submodule(name if run == "scratch" else f"transformer.{name}") for name in names}
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.02, total_iters=50)
    history = {name: np.empty((STEPS, SAMPLE // 256, 256), np.float32) for name in names}
    for step in trange(STEPS, desc=f"recording {run}", mininterval=5):
        optimizer.zero_grad()
        workload.loss(model, rng, False).backward()
        for name, layer in layers.items():
            history[name][step] = sample(layer)
        optimizer.step()
        warmup.step()
    return history


def recorded(run: str) -> dict[str, np.ndarray]:
    """Per tensor, its gradients with the shape (steps, runs, 256)."""
    path = CACHE / f"{run}.npz"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.npz")
        np.savez(partial, **record(run))
        partial.rename(path)
    return dict(np.load(path))
