"""A compiled step in another process: from the compilation cache, exported, or serialized."""

import functools
import json
import os
import pickle
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P
from jax.experimental import serialize_executable
from jax.sharding import NamedSharding

import lowbit_optax as lowbit
from tests import oracle
from tests.dispatch.meshes import BOTH, make_mesh

FLAG = "jax_remove_custom_partitioning_ptr_from_cache_key"


def prepare(kind, tx):
    """A jitted step and its arguments, on a mesh of this kind or else on one device."""
    params = oracle.normal({"w": (16, 384)})
    if kind:
        params = jax.device_put(params, NamedSharding(make_mesh(kind), P(None, BOTH)))
    return jax.jit(functools.partial(lowbit.step, tx)), (params, tx.init(params), params)


def compile_all(second):
    """For each case, whether its step came from the cache, and how far it moved the weights."""
    events, found = [], {}
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    cases = {
        "explicit": ("explicit", lowbit.sgd(0.1, 0.9)),
        "xla": ("auto", lowbit.sgd(0.1, 0.9, implementation="xla")),
        "auto, with the flag": ("auto", lowbit.sgd(0.1, 0.9, block_size=64)),
        # The kernel squares where it added, and all that XLA is given before partitioning has the same shapes.
        "another kernel": ("auto", lowbit.quantize(nudged(jnp.multiply if second else jnp.add))),
    }
    for name, (kind, tx) in cases.items():
        jax.config.update(FLAG, name not in ("explicit", "xla"))
        step, args = prepare(kind, tx)
        events.clear()
        moved = jax.block_until_ready(step(*args))[0]
        found[name] = "/jax/compilation_cache/cache_hits" in events, oracle.error(moved, args[0])
    return found


def nudged(combine):
    return optax.chain(optax.trace(0.9), optax.stateless_with_tree_map(lambda update, _: combine(update, update)))


def test_a_second_process_hits_the_compilation_cache(tmp_path):
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    settings["JAX_RAISE_PERSISTENT_CACHE_ERRORS"] = "1"
    first, second = (
        json.loads(
            subprocess.check_output([sys.executable, "-m", "tests.dispatch.test_reuse", run], env=os.environ | settings)
        )
        for run in ("first", "second")
    )
    assert not any(hit for hit, _ in first.values())
    (is_confused, moved), (_, before) = second.pop("another kernel"), first.pop("another kernel")
    assert not is_confused and moved != before
    assert second == {name: [True, moved] for name, (_, moved) in first.items()}
    assert [moved for _, moved in second.values()] == pytest.approx([0.1] * 3, rel=1e-3)


@pytest.mark.parametrize("kind", [None, "auto", "explicit"])
def test_export(kind):
    step, args = prepare(kind, lowbit.sgd(0.1, 0.9))
    leaves, structure = jax.tree.flatten(args)
    flat = jax.jit(lambda *leaves: step(*structure.unflatten(leaves))[0]["w"])
    exported = jax.export.export(flat)(*leaves)
    assert "custom_call" not in exported.mlir_module()
    chex.assert_trees_all_close(exported.call(*leaves), 0.9 * args[0]["w"], rtol=1e-6)


def test_exporting_a_kernel_that_was_asked_for_names_the_option():
    step, args = prepare("auto", lowbit.sgd(0.1, 0.9, implementation="cpu"))
    with pytest.raises(NotImplementedError, match="Pass implementation='xla'"):
        jax.export.export(step)(*args)


@pytest.mark.slow
def test_a_serialized_executable_loads_or_names_the_option():
    load = "import pickle, sys; from jax.experimental import serialize_executable as s; "
    load += "s.deserialize_and_load(*pickle.load(sys.stdin.buffer))"
    results = {}
    for implementation in ("xla", None):
        step, args = prepare("auto", lowbit.sgd(0.1, 0.9, implementation=implementation))
        saved = pickle.dumps(serialize_executable.serialize(step.lower(*args).compile()))
        results[implementation] = subprocess.run([sys.executable, "-c", load], input=saved, capture_output=True)
    assert results["xla"].returncode == 0
    assert b"implementation_xla" in results[None].stderr


if __name__ == "__main__":
    print(json.dumps(compile_all(second=sys.argv[1] == "second")))
