import jax.numpy as jnp
import numpy as np
import pytest

from lowbit_optax.formats import dither, round_to
from lowbit_optax.formats.dither import block_dither

COUNT = jnp.arange(4096, dtype=jnp.uint32)
ONE = jnp.uint32(1)
halves = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


@pytest.mark.parametrize("axis", ["index", "step", "salt"])
def test_dither_is_uniform_along_each_argument(axis):
    words = np.asarray(dither(**{"index": ONE, "step": ONE, "salt": ONE, axis: COUNT}))
    # Random numbers would miss 256 by about 16. The index and the step must do much better.
    assert np.abs(np.bincount(words >> 28, minlength=16) - 256).max() <= (64 if axis == "salt" else 4)


def test_no_period_falls_in_with_the_dither():
    """At every 987th step, a plain golden-ratio sequence takes 275 turns to cross an eighth of the interval."""
    steps = np.arange(1, 3000, dtype=np.uint32)[:, None] * np.arange(128, dtype=np.uint32)
    for words in dither(ONE, steps, ONE), block_dither(steps, ONE):
        eighths = np.asarray(words) >> 29
        counts = np.sum(eighths[..., None] == np.arange(8), axis=1)
        assert np.abs(counts - 16).max() <= 20  # Random numbers would miss 16 by about 4.


@halves
@pytest.mark.parametrize("value", [1.0003, -0.99993, 3.3e-6, -1e-8, 60001.0])
def test_rounding_picks_either_neighbour_without_bias(dtype, value):
    rounded = np.asarray(round_to(jnp.full(4096, value), dtype, dither(COUNT, ONE, ONE)))
    low, high = np.unique(rounded)
    assert np.nextafter(low.astype(dtype), np.array(np.inf, dtype)).astype(np.float32) == high
    np.testing.assert_array_equal(rounded.astype(dtype).astype(np.float32), rounded)
    assert abs(rounded.mean(dtype=np.float64) - np.float32(value)) < 0.002 * (high - low)


@halves
def test_the_middle_word_rounds_to_nearest(dtype):
    rng = np.random.default_rng(0)
    values = (rng.standard_normal(4096) * 10 ** rng.uniform(-4, 4, 4096)).astype(np.float32)
    values = (values.view(np.int32) | 3).view(np.float32)  # No ties.
    rounded = round_to(values, dtype, jnp.uint32(0x80000000))
    np.testing.assert_array_equal(rounded, values.astype(dtype).astype(np.float32))


@halves
@pytest.mark.parametrize("word", [0, 0xFFFFFFFF])
def test_exact_and_special_values_are_kept(dtype, word):
    widest_nan = np.int32(0x7FFFFFFF).view(np.float32)
    values = np.array([0, -1.5, jnp.finfo(dtype).max, np.inf, -np.inf, np.nan, widest_nan], np.float32)
    np.testing.assert_array_equal(round_to(values, dtype, jnp.uint32(word)), values)


def test_float16_overflows_where_a_cast_does():
    rounded = round_to(jnp.array([65519.0, 65520.0, -1e9]), jnp.float16, jnp.uint32(0xFFFFFFFF))
    np.testing.assert_array_equal(rounded, [65504, np.inf, -np.inf])
