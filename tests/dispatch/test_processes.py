"""Checkpoints across meshes and across processes."""

import functools
import os
import socket
import subprocess
import sys

import chex
import jax
import orbax.checkpoint as ocp
from jax import P
from jax.sharding import AxisType, NamedSharding

import lowbit_optax as lowbit
from tests import oracle

SHAPES = {"a": (64, 1024), "b": (64, 768)}
TX = lowbit.adamw(0.1, bits=4)


def train_on(spec, steps, first=0, restore=None):
    mesh = jax.make_mesh((jax.device_count(),), ("x",), axis_types=(AxisType.Auto,))
    start, sharding = jax.device_get(oracle.normal(SHAPES)), NamedSharding(mesh, spec)
    shardings = dict.fromkeys(SHAPES, sharding), lowbit.state_shardings(TX, start, sharding)
    carry = jax.jit(lambda: (start, TX.init(start)), out_shardings=shardings)()
    carry = ocp.StandardCheckpointer().restore(restore, carry) if restore else carry
    step = jax.jit(functools.partial(lowbit.step, TX), out_shardings=shardings)
    for number in range(first, first + steps):
        grads = jax.device_put(jax.device_get(oracle.gradient(start, number)), sharding)
        carry = jax.block_until_ready(step(grads, carry[1], carry[0]))
    return carry


def save(carry, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, carry)


def assert_resumes(path, spec):
    resumed = train_on(spec, 2, first=2, restore=path)
    chex.assert_trees_all_equal(jax.device_get(resumed), oracle.train(TX, oracle.normal(SHAPES), 4))


def test_resuming_on_another_split(tmp_path):
    save(train_on(P(None, "x"), 2), tmp_path / "saved")  # The shards of "b" are narrower than a block.
    assert_resumes(tmp_path / "saved", P("x"))


def test_two_killed_processes_resume_as_one(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "tests.dispatch.test_processes", f"127.0.0.1:{port}", tmp_path / "saved"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"}
    workers = [subprocess.Popen([*command, rank], env=environment, stdout=subprocess.PIPE, text=True) for rank in "01"]
    try:
        assert all("saved\n" in iter(worker.stdout.readline, "") for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    assert_resumes(tmp_path / "saved", P(None, "x"))


if __name__ == "__main__":
    address, path, rank = sys.argv[1:]
    jax.distributed.initialize(address, 2, int(rank), initialization_timeout=120, coordinator_bind_address=address)
    save(train_on(P("x"), 2), path)
    print("saved", flush=True)
    train_on(P("x"), 10_000)
