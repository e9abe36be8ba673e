"""A large model's summary fits on a screen, and loses no bytes."""

import jax
import numpy as np

import lowbit_optax as lowbit


def summary_of(shapes, **options):
    params = {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in shapes.items()}
    return lowbit.summary(jax.eval_shape(lowbit.sgd(0.1, 0.9, **options).init, params))


def bytes_by_path(text):
    cells = [[cell.strip() for cell in line.split("  ") if cell] for line in text.splitlines()[1:-1]]
    return {path: int(size.replace(",", "")) for path, _, size, *_ in cells}


def test_repeated_layers_and_small_parameters_are_folded():
    layer = {"fc1/kernel": (64, 128), "fc1/bias": (128,), "norm/scale": (64,)}
    shapes = {f"layers_{i}/{path}": shape for i in range(12) for path, shape in layer.items()}
    summary = summary_of(shapes | {"embed": (100, 128)}, full_precision="layers_11/fc1/kernel")
    assert bytes_by_path(repr(summary)) == {
        "embed": 100 * 132,
        "layers_*/fc1/kernel (11)": 11 * 64 * 132,
        "layers_11/fc1/kernel": 64 * 128 * 4,
        "24 small parameters": 12 * 192 * 4,
    }
    assert bytes_by_path(summary.table(folded=False)) == {row.path: row.bytes for row in summary.rows}


def test_the_least_of_many_unlike_parameters_are_folded():
    summary = summary_of({"w" * (i + 1): (32 + i, 128) for i in range(30)})
    lines = bytes_by_path(repr(summary))
    assert len(lines) == 23 and sum(lines.values()) == summary.bytes
    assert lines["8 other parameters"] == sum(range(32, 40)) * 132


def test_bytes_per_device_when_there_are_shardings():
    tx, params = lowbit.sgd(0.1, 0.9), {"w": jax.ShapeDtypeStruct((64, 256), np.float32)}
    state, mesh = jax.eval_shape(tx.init, params), jax.sharding.AbstractMesh((4,), ("x",))
    assert lowbit.summary(state).device_bytes is None and "per device" not in repr(lowbit.summary(state))
    assert lowbit.summary(state, jax.NamedSharding(mesh, jax.P())).device_bytes == 64 * 264
    summary = lowbit.summary(state, lowbit.state_shardings(tx, params, jax.NamedSharding(mesh, jax.P(None, "x"))))
    assert summary.device_bytes == summary.rows[0].device_bytes == 16 * 264
    assert "bytes per device" in repr(summary) and repr(summary).count("4,224") == 2
