import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from lowbit_optax.formats import FORMATS, Codec, choose, logarithmic
from lowbit_optax.formats.base import Noise, positive_range
from lowbit_optax.formats.pooled import POOLS

# Every format, and each pooled pair, with the relative error allowed in one round trip of the first moment.
ERRORS = {
    ("float32",): 0.0,
    ("bfloat16",): 0.003,
    ("fp8",): 0.05,
    ("fp8_positive",): 0.05,
    ("log2",): 2.0,
    ("log4",): 0.2,
    ("log8",): 0.01,
    ("log16",): 1e-4,
    ("signed4",): 0.25,
    ("signed8",): 0.015,
    ("signed16",): 1e-4,
    ("mean8",): 0.015,
    ("mean16",): 1e-4,
    ("ratio16", "log16"): 1e-3,
    ("ratio8", "log8"): 0.012,
    ("ratio4", "log8"): 0.2,
    ("ratio4", "log4"): 0.2,
    ("ratio4", "log2"): 0.4,
    ("signed2",): 0.6,
    ("ratio2", "log8"): 0.5,
    ("ratio2", "log2"): 0.6,
    ("ratio8", "bfloat16"): 0.012,
    ("fp8_ratio", "fp8_positive"): 0.06,
}
every_codec = pytest.mark.parametrize("names", ERRORS, ids="+".join)
SHAPE = (64, 128)


def is_signed(name):
    return "log" not in name and "positive" not in name


def codec_of(names):
    return Codec(tuple(FORMATS[name] for name in names), (1, None) if len(names) == 2 else (None,))


@functools.cache
def round_trip(names):
    """A function from blocks of each moment and a step to their codes, scale words and decoded values."""
    codec = codec_of(names)

    def block(values, index, step):
        codes, scales = codec.encode(values, [jnp.int32(0)] * len(names), index, step, jnp.uint32(1))
        return codes, scales, codec.decode(codes, scales)

    blocks = jax.jit(jax.vmap(block, (0, 0, None)))
    index = np.arange(np.prod(SHAPE), dtype=np.uint32).reshape(SHAPE)
    return lambda values, step=0: jax.tree.map(np.asarray, blocks(values, index, np.uint32(step)))


def moments(names):
    rng = np.random.default_rng(0)
    second = np.exp(rng.standard_normal(SHAPE, np.float32))
    first = rng.standard_normal(SHAPE, np.float32) * np.sqrt(second)
    return [first, second] if len(names) == 2 else [first if is_signed(names[0]) else second]


def test_every_format_is_covered():
    assert {name for names in ERRORS for name in names} == set(FORMATS)


@every_codec
def test_a_round_trip_is_close(names):
    values = moments(names)
    error = round_trip(names)(values)[2][0] - values[0]
    assert np.linalg.norm(error) <= ERRORS[names] * np.linalg.norm(values[0])


@every_codec
def test_zeros_stay_zeros(names):
    codec = codec_of(names)
    codes = [jnp.zeros(8, jnp.int32 if fmt.scaled else fmt.dtype) for fmt in codec.formats]
    assert not np.any(codec.decode(codes, [jnp.int32(0)] * len(names)))
    values = moments(names)
    for x in values:
        x[:, ::3] = x[0] = 0
    for step in range(20):
        for x, decoded in zip(values, round_trip(names)(values, step)[2]):
            assert not decoded[x == 0].any()


@pytest.mark.parametrize("names", [names for names in ERRORS if FORMATS[names[-1]].scaled], ids="+".join)
def test_any_bits_give_valid_codes_and_finite_values(names):
    """Blocks of arbitrary floats, and of floats crowded at either end of the range."""
    rng = np.random.default_rng(0)
    for low, high in [(0, 2**31), (0, 2**27), (2**31 - 2**26, 2**31)]:
        values = [rng.integers(low, high, SHAPE).astype(np.int32).view(np.float32) for _ in names]
        if is_signed(names[0]):
            values[0] = np.where(rng.random(SHAPE) < 0.5, values[0], -values[0])
        codes, _, decoded = round_trip(names)(values)
        for name, code in zip(names, codes):
            assert code.min() >= 0 and code.max() < 2 ** FORMATS[name].bits
        is_held = np.abs(values[0]) < 2.0**127 if names[0].startswith("mean") else True
        assert (np.isfinite(decoded[-1]) == is_held).all()


@pytest.mark.parametrize("name", ["log2", "log4", "log8", "log16", "fp8_positive"])
def test_a_positive_value_never_becomes_zero(name):
    values = 10 ** np.random.default_rng(0).uniform(-30, 30, SHAPE).astype(np.float32)
    assert (round_trip((name,))([values])[2][0] > 0).all()


@pytest.mark.parametrize("error", [0, 4])
@pytest.mark.parametrize(
    "grid",
    [*(FORMATS[f"log{bits}"] for bits in (2, 4, 8, 16)), *(POOLS["ratio4", name].partner for name in ("log2", "log4"))],
    ids=str,
)
def test_the_most_extreme_dither_keeps_both_ends_on_the_grid(grid, error, monkeypatch):
    """So does an `error` in the last bits of the range, which XLA may take from another computation of the values."""

    def narrowed(values):
        low, high = positive_range(values)
        return jnp.minimum(low + error, high - error), high - error

    monkeypatch.setattr(logarithmic, "positive_range", narrowed)
    rng = np.random.default_rng(0)
    least = rng.integers(2**23, 2**24, 100_000)
    ends = np.stack([least, least + np.exp2(rng.uniform(-1, 30.9, least.size)).astype(int)], 1)
    blocks = np.tile(ends, 2).astype(np.int32).view(np.float32)
    noise = Noise(np.array([2**31, 2**31, 2**31 - 1, 2**31 - 1], np.uint32), np.uint32(0))
    codes, _ = jax.jit(jax.vmap(lambda block: grid.encode(block, jnp.int32(0), noise)))(blocks)
    assert codes.min() == 1 and 0.99 * grid.levels < codes.max() <= grid.levels


@pytest.mark.parametrize("name", ["bfloat16", "fp8", "fp8_positive", "log8", "signed4", "signed8"])
def test_rounding_errors_average_out(name):
    (values,) = moments((name,))
    errors = np.stack([round_trip((name,))([values], step)[2][0] - values for step in range(400)])
    assert np.linalg.norm(errors.mean(0)) < 0.04 * np.linalg.norm(errors[0])


def documented(name, codes, word, levels=None):
    """One format as docs/formats.md describes it, written independently in NumPy."""

    def as_float(bits):
        return bits.astype(np.uint32).view(np.float32).astype(np.float64)

    bits = FORMATS[name].bits
    if not FORMATS[name].scaled:
        return codes.astype(np.float64)
    codes, word = codes.astype(np.int64), word.view(np.uint32).astype(np.int64)[:, None]
    if name.startswith("fp8"):
        return codes.astype(np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64) * as_float(word)
    if name.startswith("log"):
        m = 6 if bits >= 8 else 9
        gap = ((2**m + word % 2**m) << (word >> m) % 32) >> m
        return np.where(codes > 0, as_float((word >> m + 5 << m + 4) - (codes - 1) * gap), 0)
    if name in ("signed2", "ratio2"):
        return (codes - 1 if levels == 3 else (codes + 2) % 4 - 2) * as_float(word)
    if name.startswith(("signed", "mean")) or name == "ratio16":
        top = 2 ** (bits - 1) - 1
        size = as_float(0x3F800000 + (codes & top) * (word % 32) * (2**23 // top)) - 1
        return np.where(codes > top, -size, size) * as_float(word - word % 32)
    wrapped, word = word >> 31, word % 2**31
    if name == "ratio8":
        return ((codes + wrapped * word) % 256 - word % 256) * as_float(word - word % 256)
    codes = np.where(wrapped, (codes + 7) % 16, codes)
    place, fine = codes - levels // 2, {15: 4, 21: 5, 9: 2}[levels]
    return (1.5 * place - 0.5 * np.clip(place, -fine, fine)) * as_float(word)


def documented_five(codes, ratio_word, word):
    ratio_word, word = (w.view(np.uint32).astype(np.int64)[:, None] for w in (ratio_word, word))
    up, down = (((512 + w % 512) << (w >> 9) % 32) >> 9 for w in (word, ratio_word))
    bits = (word >> 14 << 13) + np.choose(codes, [0 * up, 3 * up, up, 0 * up, -down, -3 * down])
    return np.where(codes > 0, bits.astype(np.uint32).view(np.float32), 0).astype(np.float64)


@every_codec
def test_stored_bits_mean_what_the_manual_says(names):
    """Checkpoints depend on this. A format whose meaning changes needs a new name."""
    values = moments(names)
    for x in values:
        x[:, 0] = 0
    codes, words, decoded = round_trip(names)(values)
    levels = {("ratio4", "log4"): 21, ("ratio4", "log2"): 9, ("ratio2", "log2"): 3}.get(names)
    if levels:
        words[0] = words[0] & (2**31 - 1)
        number = codes[0] + 2 ** FORMATS[names[0]].bits * codes[1]
        codes = [np.where(number > 0, (number - 1) % levels, levels // 2), (number - 1) // levels + 1]
    expected = [documented(*args, levels or 15) for args in zip(names, codes, words)]
    if levels == 3:
        expected = [documented("ratio2", codes[0], words[0] & -(2**14), 3), documented_five(codes[1], *words)]
    if len(names) == 2:
        expected[0] *= ((expected[1].astype(np.float32).view(np.int32) >> 1) + 0x1FC00000).view(np.float32)
    np.testing.assert_allclose(decoded, expected, rtol=1e-6)


@pytest.mark.parametrize("wrapped", [0, 1])
@pytest.mark.parametrize(("name", "count"), [("ratio8", 256), ("ratio4", 15)])
def test_ratio_codes_decode_with_either_sign_bit(name, count, wrapped):
    """Released states have it clear."""
    words = (np.uint32(wrapped << 31) + np.arange(0x3C123400, 0x3C123500, dtype=np.uint32)).view(np.int32)
    codes = np.tile(np.arange(count, dtype=np.int32), (len(words), 1))
    decoded = jax.vmap(FORMATS[name].decode)(codes, words)
    np.testing.assert_array_equal(decoded, documented(name, codes, words, 15).astype(np.float32))


@every_codec
def test_x64_changes_no_type(names):
    codec = codec_of(names)

    def both_ways(values, scales, index, step):
        return codec.decode(*codec.encode(values, scales, index, step, step))

    block = [x[0] for x in moments(names)]
    with jax.enable_x64():
        jaxpr = jax.make_jaxpr(both_ways)(block, [np.int32(0)] * len(names), np.zeros(128, np.uint32), np.uint32(0))
    assert "64[" not in str(jaxpr)


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(
    ("width", "decay", "bits"),
    [(4, 0.0, 4), (4, 0.95, 4), (2, 0.9, 4), (4, 0.99, 8), (4, None, 8), (2, 0.9999, 8), (8, 1.0, 8), (16, None, 16)],
)
def test_only_signed_averages_are_widened(width, decay, bits, paired):
    assert choose(width, signed=True, decay=decay, paired=paired).bits == bits
    assert choose(width, signed=False, decay=decay, paired=paired).bits == width


def test_bad_requests_are_refused():
    with pytest.raises(ValueError, match="Unknown format 3"):
        choose(3, signed=True, decay=0.9, paired=False)
    with pytest.raises(ValueError, match="ratio8 needs"):
        Codec((FORMATS["ratio8"],), (None,))
