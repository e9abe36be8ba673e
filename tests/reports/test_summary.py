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
