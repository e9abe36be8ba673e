"""Plain XLA, which is what a TPU gets, holds the temporaries of only a piece of a leaf."""

import jax

import lowbit_optax as lowbit
from benchmarks.gpu_code import stepper


def traced(tx, shape):
    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name in "ab"}
    return stepper(tx).trace(params, jax.eval_shape(tx.init, params), params), sum(x.size for x in params.values())


def test_on_the_cpu():
    step, weights = traced(lowbit.adamw(0.1, implementation="xla"), (1024, 1024))
    assert step.lower().compile().memory_analysis().temp_size_in_bytes < 1.5 * weights


def test_on_a_tpu():
    text = traced(lowbit.adamw(0.1), (4096, 4096))[0].lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo.while" in text
    assert f"tensor<{4096 * 32 // 16}x1x128xf32>" in text and f"tensor<{4096 * 32}x1x128xf32>" not in text
