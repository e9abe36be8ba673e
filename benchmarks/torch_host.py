"""The host's time for a GPU step of 300 parameters, with launches stubbed out: `python -m benchmarks.torch_host`."""

import statistics
import timeit
from unittest import mock

import torch

import lowbit_optax.torch as lowbit
from benchmarks.speed_shapes import MODELS
from lowbit_optax.torch.launch import _kernels


def milliseconds(kind: type, shapes: list, **options) -> float:
    params = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = kind(params, **options)
    optimizer.step()
    return 1e3 * statistics.median(timeit.repeat(optimizer.step, number=1, repeat=200))


if __name__ == "__main__":
    with mock.patch.object(_kernels, "launcher", return_value=lambda *_: None):
        print(f"lowbit: {milliseconds(lowbit.AdamW, MODELS['small'], implementation='triton'):.2f} ms")
    # On one element each, what it takes is all the host's too.
    print(f"torch's fused AdamW: {milliseconds(torch.optim.AdamW, [(1,)] * 300, fused=True):.2f} ms")
