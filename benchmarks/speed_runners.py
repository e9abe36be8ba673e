"""Each way to take an optimizer step, as a function of no arguments that returns once the step is done."""

import functools
import math
import time

import numpy as np


def arrays(shapes, seed):
    """Gradient-like values. They are tiled, since drawing them would take longer than the benchmark."""
    pool = np.random.default_rng(seed).normal(0, 0.02, 1_000_003).astype(np.float32)
    return (np.resize(pool, math.prod(shape)).reshape(shape) for shape in shapes)


def in_jax(tx, shapes, interface="step", dtype="float32"):
    import jax

    params, grads = (
        {f"w{i}": jax.numpy.array(x, dtype) for i, x in enumerate(arrays(shapes, seed))} for seed in (0, 1)
    )
    if interface == "nnx":
        return _in_nnx(tx, params, grads)
    return stepping(tx, params, lambda _, grads: grads, grads, interface)


def stepping(tx, params, gradient, data, interface):
    """Steps on `gradient(params, data)`, in one jit."""
    import jax
    import optax

    import lowbit_optax as lowbit

    if interface == "linen":
        from flax.training import train_state

        kind = lowbit.flax.TrainState if _is_ours(tx, params) else train_state.TrainState
        carry = kind.create(apply_fn=None, params=params, tx=tx).replace(step=jax.numpy.zeros((), "int32"))
    else:
        carry = params, tx.init(params)

    @functools.partial(jax.jit, donate_argnums=0)
    def advance(carry, data):
        if interface == "linen":
            return carry.apply_gradients(grads=gradient(carry.params, data))
        grads = gradient(carry[0], data)
        if interface == "step":
            return lowbit.step(tx, grads, carry[1], carry[0])
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    def run():
        nonlocal carry
        carry = advance(carry, data)
        jax.tree.leaves(carry)[0].block_until_ready()  # All of a call's results become ready together.

    run.temporaries = lambda: advance.lower(carry, data).compile().memory_analysis().temp_size_in_bytes
    return run


def _is_ours(tx, params):
    """Each side takes its own library's classes."""
    import jax

    from lowbit_optax.transforms import holds_quantized

    return holds_quantized(jax.eval_shape(tx.init, params))


def _in_nnx(tx, params, grads):
    import jax
    from flax import nnx

    import lowbit_optax as lowbit

    def module(tree):
        return nnx.Dict({name: nnx.Param(x) for name, x in tree.items()})

    model = module(params)
    optimizer = (lowbit.nnx.Optimizer if _is_ours(tx, params) else nnx.Optimizer)(model, tx, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def advance(model, optimizer, grads):
        optimizer.update(model, nnx.state(module(grads)))  # nnx.jit would copy gradients that came in as variables.

    def run():
        advance(model, optimizer, grads)
        jax.block_until_ready(optimizer.step[...])

    return run


def in_torch(make, shapes, dtype="float32"):
    import torch

    params = [torch.nn.Parameter(torch.tensor(x, dtype=getattr(torch, dtype))) for x in arrays(shapes, 0)]
    for param, grad in zip(params, arrays(shapes, 1)):
        param.grad = torch.tensor(grad, dtype=param.dtype)
    return make(params).step


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def race(runs, budget=1.0):
    """For each run, the first call's time and the median of later ones. They take turns, to share any noise."""
    first = [seconds(run) for run in runs]
    times, start = [[] for _ in runs], time.perf_counter()
    while len(times[0]) < 4 or time.perf_counter() - start < budget:
        for run, taken in zip(runs, times):
            taken.append(seconds(run))
    return first, [float(np.median(taken[1:])) for taken in times]
