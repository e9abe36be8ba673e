"""What `benchmarks.gpu` times. A runner takes shapes and the weights' type, compiles, and returns a timer."""

import functools
import gc
import importlib
import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

OPTAX, FUSED = "optax.adamw, float32 state", "torch fused AdamW"
JUDGED = ("lowbit step, 8-bit", "lowbit torch, 8-bit")
_FLASH, _FLASH_WITH_ERROR_BITS = "FlashOptim", "FlashOptim with error bits"
_MAIN = (*JUDGED, OPTAX, FUSED)  # FlashOptim and torchao compile or tune for each size, and other models have many.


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


def figures(shapes: list, time: float, weights: int, state: int, peak: int) -> dict:
    count = sum(map(math.prod, shapes))
    return {"seconds": time, "count": count, "moved": (3 * weights + 2 * state) / count, "peak": peak / count}


def in_jax(shapes: list, dtype: str, *, in_two: bool = False, **options) -> Callable[[int], dict]:
    """Without options it is Optax's own. `in_two` takes `update` and then `apply_updates`, as Flax does."""
    import jax
    import numpy as np
    import optax

    import lowbit_optax as lowbit

    tx = lowbit.adamw(1e-4, **options) if options else optax.adamw(1e-4)

    def advance(params, state, grads):
        if not in_two:
            return lowbit.step(tx, grads, state, params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def size(tree) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))

    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    # Optax's state takes its type from these.
    state = jax.eval_shape(tx.init, params if options else [x.update(dtype=np.float32) for x in params])
    compiled = jax.jit(advance, donate_argnums=(0, 1)).lower(params, state, params).compile()
    plan = compiled.memory_analysis()
    peak = plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes - plan.alias_size_in_bytes

    def arrays():
        normal = [[jax.random.normal(jax.random.key(seed), shape, dtype) for shape in shapes] for seed in (0, 1)]
        return normal[0], jax.tree.map(lambda x: jax.numpy.zeros(x.shape, x.dtype), state), normal[1]

    for shape in set(shapes):
        jax.random.normal(jax.random.key(0), shape, dtype)  # compiles it

    def timer(steps: int) -> dict:
        *carry, grads = arrays()

        def step() -> None:
            carry[:] = compiled(*carry, grads)

        time = seconds(step, lambda: jax.block_until_ready(carry), steps)
        return figures(shapes, time, size(params), size(state), peak)

    return timer


def in_torch(module: str, name: str, shapes: list, dtype: str, **options) -> Callable[[int], dict]:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def started(shapes):
        params = [
            torch.randn(shape, dtype=getattr(torch, dtype), device=device, requires_grad=True) for shape in shapes
        ]
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer = getattr(importlib.import_module(module), name)(params, lr=1e-4, **options)
        optimizer.step()
        return optimizer, sum(param.nbytes for param in params)

    def free() -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def timer(steps: int) -> dict:
        before = torch.cuda.memory_allocated() if device == "cuda" else 0
        optimizer, weights = started(shapes)
        if device == "cpu":
            return figures(shapes, seconds(optimizer.step, wait, steps), weights, 0, 0)
        state = torch.cuda.memory_allocated() - before - 2 * weights
        torch.cuda.reset_peak_memory_stats()
        time = seconds(optimizer.step, wait, steps)
        del optimizer
        free()
        return figures(shapes, time, weights, state, torch.cuda.max_memory_allocated() - before)

    started(list(dict.fromkeys(shapes)))
    free()
    return timer


def copy(shapes: list, dtype: str) -> Callable[[int], dict]:
    """Copies as many float32s as there are weights."""
    import torch

    def timer(steps: int) -> dict:
        on_gpu, count = torch.cuda.is_available(), sum(map(math.prod, shapes))
        source, target = torch.rand(2, count, device="cuda" if on_gpu else "cpu")
        time = seconds(lambda: target.copy_(source), torch.cuda.synchronize if on_gpu else lambda: None, steps)
        return {"seconds": time, "count": count, "moved": 8, "peak": 8}

    return timer


def applies(name: str, dtype: str, is_main: bool) -> bool:
    if not is_main:
        return name in _MAIN and dtype == "bfloat16"
    return (name, dtype) not in ((_FLASH_WITH_ERROR_BITS, "float32"), ("copy", "bfloat16"))


class Family(NamedTuple):
    """Runners that share a process, and the packages that they need."""

    needs: list[str]
    runners: dict[str, Callable]


def _jax(**options) -> Callable:
    return functools.partial(in_jax, **options)


def _torch(module: str, name: str, **options) -> Callable:
    return functools.partial(in_torch, module, name, **options)


_OURS = "lowbit_optax.torch", "AdamW"
FAMILIES = {
    "torch": Family(["torch"], {"copy": copy, FUSED: _torch("torch.optim", "AdamW", fused=True)}),
    "lowbit-torch": Family(
        ["torch"],
        {
            JUDGED[1]: _torch(*_OURS),
            "lowbit torch, 4-bit": _torch(*_OURS, bits=4),
            "lowbit torch, 2-bit": _torch(*_OURS, bits=2),
            "lowbit torch, 8-bit, offloaded": _torch(*_OURS, offload=True),
        },
    ),
    "optax": Family([], {OPTAX: _jax()}),
    "default": Family(
        [],
        {
            JUDGED[0]: _jax(bits=8),
            "lowbit step, 4-bit": _jax(bits=4),
            "lowbit step, 2-bit": _jax(bits=2),
            "lowbit update, 8-bit": _jax(bits=8, in_two=True),
        },
    ),
    "triton": Family(
        ["jax_triton"], {f"lowbit step in Triton, {n}-bit": _jax(bits=n, implementation="triton") for n in (8, 4)}
    ),
    "xla": Family([], {"lowbit step in XLA, 8-bit": _jax(implementation="xla")}),
    "bitsandbytes": Family(
        ["torch", "bitsandbytes"], {"bitsandbytes AdamW8bit": _torch("bitsandbytes.optim", "AdamW8bit")}
    ),
    "flashoptim": Family(
        ["torch", "flashoptim"],
        {
            _FLASH: _torch("flashoptim", "FlashAdamW", master_weight_bits=None),
            _FLASH_WITH_ERROR_BITS: _torch("flashoptim", "FlashAdamW"),
        },
    ),
    "torchao": Family(
        ["torch", "torchao"], {f"torchao AdamW{n}bit": _torch("torchao.optim", f"AdamW{n}bit") for n in (8, 4)}
    ),
}
