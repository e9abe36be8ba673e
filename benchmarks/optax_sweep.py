"""Runs `quantize` over every optimizer that Optax exports, and prints a Markdown table of the results.

Each optimizer fits a linear model to noisy minibatches for 150 steps. Run as `python -m benchmarks.optax_sweep`.
"""

import functools
import inspect
import warnings
from types import FunctionType

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib as contrib

import lowbit_optax as lowbit

RATE, STEPS, SHAPE = 0.01, 150, (128, 128)
# Every other optimizer runs with `learning_rate=RATE` and its defaults.
SETTINGS = {
    "acprop": {"learning_rate": RATE, "eps_root": 1e-4},
    "adadelta": {"learning_rate": 10.0},
    "adagrad": {"learning_rate": 0.3},
    "dpsgd": {"learning_rate": 0.1, "l2_norm_clip": 10.0, "noise_multiplier": 1e-3, "key": 0, "momentum": 0.9},
    "dadapt_adamw": {"estim_lr0": 1e-3},
    "prodigy": {"estim_lr0": 1e-3},
    "dog": {},
    "dowg": {},
    "cocob": {},
    "lbfgs": {"learning_rate": 0.1, "linesearch": None},
    "lars": {"learning_rate": 2.0},
    "noisy_sgd": {"learning_rate": 0.3, "eta": 1e-6, "key": 0},
    "polyak_sgd": {},
    "sgd": {"learning_rate": 0.1, "momentum": 0.9},
    "simplified_ademamix": {"learning_rate": 3e-4},
    "sm3": {"learning_rate": 0.3},
    "galore": {"learning_rate": RATE, "rank": 32},
    "muon": {"learning_rate": 0.05},
}
COMPOSITES = {
    "rmsprop, centered": lambda: optax.rmsprop(RATE, centered=True, momentum=0.5),
    "adam, then ema": lambda: optax.chain(optax.adam(RATE), optax.ema(0.5)),
    "apply_every": lambda: optax.chain(optax.adam(RATE), optax.apply_every(2)),
    "lookahead": lambda: optax.lookahead(optax.adam(RATE), 5, 0.5),
    "mechanize": lambda: contrib.mechanize(optax.adam(1.0), s_init=1e-3),
    "sam": lambda: contrib.sam(optax.adam(RATE), optax.chain(contrib.normalize(), optax.sgd(0.01))),
    "schedule_free": lambda: contrib.schedule_free(optax.adam(RATE, b1=0.0), RATE),
}


def optimizers():
    """Every exported function that makes a whole optimizer, by name, and the wrappers that keep state."""
    found = {}
    for module in (optax, contrib):
        for name, function in inspect.getmembers(module, lambda x: isinstance(x, FunctionType | functools.partial)):
            parameters = inspect.signature(function).parameters
            is_optimizer = "learning_rate" in parameters and not name.startswith(("scale_by", "_"))
            if name in SETTINGS or (is_optimizer and name not in COMPOSITES):
                found[name] = functools.partial(function, **SETTINGS.get(name, {"learning_rate": RATE}))
    return dict(sorted((found | COMPOSITES).items()))


@functools.cache
def problem():
    rng = np.random.default_rng(0)
    start, target = (rng.normal(0, 0.2, SHAPE).astype(np.float32) for _ in range(2))
    inputs = (rng.normal(size=(STEPS, 64, SHAPE[0])) * rng.lognormal(0, 0.3, SHAPE[0])).astype(np.float32)
    return start, target, inputs


def advance(name, tx, carry, batch):
    params, state = carry
    batch = problem()[2][0] if name == "lbfgs" else batch  # Its curvature estimates need a fixed loss.
    weights = params.fast if name == "lookahead" else params

    def loss(weights):
        return jnp.mean((batch @ (weights["w"] - problem()[1])) ** 2) * 8

    value, grads = jax.value_and_grad(loss)(weights)
    grads = jax.tree.map(lambda x: x[None], grads) if name == "dpsgd" else grads
    extra = {"obj_fn": loss} if name == "sophia" else {"value": value} if name.startswith(("momo", "polyak")) else {}
    return lowbit.step(optax.with_extra_args_support(tx), grads, state, params, **extra), value


def run(name, bits):
    """The first and last losses, then the optimizer, the parameters and its first state."""
    tx = optimizers()[name]()
    tx = tx if bits is None else lowbit.quantize(tx, bits=bits)
    params = {"w": jnp.asarray(problem()[0])}
    params = optax.LookaheadParams.init_synced(params) if name == "lookahead" else params
    state = tx.init(params)
    _, losses = jax.lax.scan(functools.partial(advance, name, tx), (params, state), problem()[2])
    return float(losses[0]), float(losses[-10:].mean()), tx, params, state


def fusion(name, tx, params, state):
    """Whether a kernel writes the state, and the weights as well."""
    graph, *_ = lowbit.fusion.trace(lambda carry, batch: advance(name, tx, carry, batch)[0])(
        (params, state), problem()[2][0]
    )
    launches = [
        step
        for step in lowbit.fusion.schedule(graph, lowbit.fusion.Memory()).steps
        if isinstance(step, lowbit.fusion.Launch)
    ]
    written = {value for launch in launches for member in launch.members for value in member.outputs}
    if not launches:
        return "no state to store"
    return f"{len(launches)} pass{'es' * (len(launches) > 1)}" if graph.outputs[0] in written else "state only"


def main():
    warnings.simplefilter("ignore", DeprecationWarning)
    warnings.filterwarnings("ignore", "quantize stores none")  # The table says so.
    print("| Optimizer | Bytes per weight | Kept exact | Fused | Last loss over first |")
    print("|---|---|---|---|---|")
    for name in optimizers():
        runs = [run(name, bits) for bits in (None, 8, 4)]
        reports = [lowbit.summary(result[-1]) for result in runs]
        sizes = ", ".join(f"{report.bytes / np.prod(SHAPE):.1f}" for report in reports)
        exact = ", ".join(row.moment for row in reports[1].rows if row.moment and row.format == "float32")
        losses = ", ".join(f"{result[1] / result[0]:.2g}" for result in runs)
        print(f"| {name} | {sizes} | {exact} | {fusion(name, *runs[1][2:])} | {losses} |", flush=True)


if __name__ == "__main__":
    main()
