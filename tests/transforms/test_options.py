"""The 32-bit fallback, the report of it, and bad input."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import lowbit_optax as lowbit
from tests import oracle

SHAPES = {"embed": {"table": (64, 128)}, "layers": [{"kernel": (32, 128), "bias": (128,)}]}
MASK = {"embed": {"table": True}, "layers": [{"kernel": False, "bias": False}]}


@pytest.fixture
def params():
    return oracle.normal(SHAPES)


@pytest.mark.parametrize(
    "options",
    [
        {"full_precision": "*embed*"},
        {"full_precision": ["embed/table", "*/bias"]},
        {"full_precision": MASK},
        {"full_precision": {"embed": True, "layers": False}},
        {"full_precision": lambda tree: jax.tree.map(lambda x: x.shape[0] == 64, tree)},
        {"full_precision": "embed/*", "bits": lowbit.by_path({"embed/*": 4})},
        {"bits": lowbit.by_path({"embed/*": 32, "*": 8}, default=4)},
    ],
)
def test_fallback_is_float32_adam_even_for_bfloat16_weights(params, options):
    params = optax.tree.cast(params, jnp.bfloat16)
    _, state = oracle.train(lowbit.adam(0.1, **options), params)
    assert oracle.bits_of(state, "embed/table") == {"mu": 32, "nu": 32}
    assert oracle.bits_of(state, "layers/0/kernel") == {"mu": 8, "nu": 8}
    plain = optax.adam(0.1)
    expected = plain.init(optax.tree.cast(params, jnp.float32))
    for number in range(5):
        _, expected = plain.update(optax.tree.cast(oracle.gradient(params, number), jnp.float32), expected)
    chex.assert_trees_all_close(state.inner[0].nu["embed"], expected[0].nu["embed"], rtol=1e-6)


def test_formats_by_moment_and_by_path(params):
    rules = lowbit.by_path({"embed/*": {"mu": 4, "nu": 16}, "*/kernel": {"nu": 2}})
    _, state = oracle.train(lowbit.adam(0.1, bits=rules), params, 1)
    assert oracle.bits_of(state, "embed/table") == {"mu": 4, "nu": 16}
    assert oracle.bits_of(state, "layers/0/kernel") == {"mu": 8, "nu": 2}


def test_summary_says_why(params):
    state = optax.chain(optax.trace(0.9), lowbit.adam(0.1, b1=0.999, bits=4, full_precision="embed/*")).init(params)
    report = lowbit.summary(state)
    lines = {line.split()[0]: line for line in str(report).splitlines()}
    assert lines["embed/table"].endswith("full_precision")
    assert lines["layers/0/bias"].endswith("min_size")
    assert lines["layers/0/kernel"].endswith("mu: a slow average needs 8 bits")
    assert lines["0/trace/embed/table"].endswith("not under quantize")
    assert report.bytes == sum(x.nbytes for x in jax.tree.leaves(state) if x.ndim)
    assert report.float32_bytes == 12 * optax.tree.size(params)
    assert f"{report.bytes:,}" in lines["total"]


def test_a_path_stays_text_in_the_summary():
    assert "\x1b" not in str(lowbit.summary(lowbit.adam(0.1).init({"a\x1b[2J\n{0}": jnp.ones(8)})))


def test_a_pattern_may_name_what_a_mask_hides(params):
    tx = optax.masked(lowbit.adam(0.1, full_precision="embed/*"), {"embed": False, "layers": True})
    assert oracle.bits_of(oracle.train(tx, params, 1)[1], "layers/0/kernel") == {"mu": 8, "nu": 8}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, "Unknown format 3"),
        ({"bits": "8"}, "Unknown format '8'"),
        ({"bits": 8.0}, "Unknown format 8.0"),
        ({"bits": {"mu": "int4"}}, "Unknown format 'int4'"),
        ({"bits": {"m": 4}}, r"moment 'm'.*\['mu', 'nu'\]"),
        ({"bits": lambda tree: jax.tree.map(lambda _: 5, tree)}, "Unknown format 5 in bits for 'embed/table'"),
        ({"bits": lambda tree: {"embed": 4}}, "no entry for 'layers'"),
        ({"bits": lowbit.by_path({"*kernal": 4})}, r"'\*kernal' matches no parameter.*layers/0/kernel"),
        ({"bits": lowbit.by_path({"*": 4, "embed/*": 32})}, r"'embed/\*' has no effect"),
        ({"full_precision": "embed"}, "'embed' matches no parameter.*embed/table"),
        ({"full_precision": ["embed/*", "*Bias"]}, r"'\*Bias' matches no parameter.*layers/0/bias"),
        ({"full_precision": {"embed": True, "layers": [{"kernel": True}]}}, "no entry for 'layers/0/bias'"),
        ({"full_precision": MASK | {"head": True}}, "entry for no parameter 'head'"),
        ({"full_precision": {"embed": 1.0, "layers": False}}, "1.0 at 'embed/table'"),
        ({"min_size": -1}, "min_size"),
        ({"block_size": 100}, "multiple of 8"),
        ({"offload": "cpu"}, "offload"),
        ({"weight_rounding": "up"}, "weight_rounding must be one of"),
        ({"implementation": "cuda"}, "implementation must be one of"),
    ],
)
def test_bad_options(params, options, message):
    with pytest.raises(ValueError, match=message):
        lowbit.adam(0.1, **options).init(params)


def test_a_building_block_cannot_round_weights():
    with pytest.raises(TypeError, match="round_weights"):
        lowbit.scale_by_adam(weight_rounding="kahan")


def test_quantize_needs_a_transformation():
    with pytest.raises(TypeError, match="Optax transformation"):
        lowbit.quantize(optax.adam)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"embed": {}}, "no gradient for 'embed/table'"),
        ({"embed": {"table": None}}, "no gradient for 'embed/table'"),
        ({"embed": {"table": jnp.ones((128, 64))}}, r"gradient at 'embed/table' has shape \(128, 64\)"),
        ({"embed": {"table": jnp.ones((2, 64, 128))}}, r"'embed/table' has shape \(2, 64, 128\)"),
        ({"head": jnp.ones(3)}, "gradient for 'head'"),
    ],
)
def test_gradients_that_do_not_fit(params, change, message):
    tx = lowbit.adamw(0.1)
    with pytest.raises(ValueError, match=message):
        tx.update(params | change, tx.init(params), params)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 4}, "'embed/table' was made with bits=4, but this optimizer has bits=8"),
        ({"bits": "fp8"}, "'embed/table' was made with bits=fp8"),
        ({"block_size": 64}, "'embed/table' was made with block_size=64"),
        ({"full_precision": "*kernel"}, r"'layers/0/kernel' was made with bits=32.*\(full_precision\)"),
        ({"min_size": 0}, r"'layers/0/bias' was made with bits=8.*\(min_size\)"),
    ],
)
def test_a_state_of_another_format(params, options, message):
    with pytest.raises(ValueError, match=message):
        lowbit.adam(0.1).update(params, lowbit.adam(0.1, **options).init(params), params)


def test_a_plain_optax_state(params):
    with pytest.raises(TypeError, match="import_state"):
        lowbit.adam(0.1).update(params, optax.adam(0.1).init(params))


def test_a_state_that_was_cast(params):
    tx = lowbit.adam(0.1)
    state = jax.tree.map(lambda x: x.astype(jnp.float32) if x.ndim else x, tx.init(params))
    with pytest.raises(ValueError, match=r"mu of 'embed/table'.*uint8.*float32"):
        tx.update(params, state)


def test_a_state_from_a_later_version(params):
    state = lowbit.adam(0.1).init(params)
    scales = {
        name: {key.replace("v1", "v2"): group for key, group in groups.items()} for name, groups in state.scales.items()
    }
    with pytest.raises(ValueError, match=r"v2.*cannot read"):
        lowbit.dequantize(state._replace(scales=scales))


@pytest.mark.parametrize("shapes", [{"": (32, 128)}, {"": {"": (32, 128), "a": (32, 128)}}], ids=str)
def test_a_parameter_with_an_empty_name(shapes):
    params = oracle.normal(shapes)
    actual, state = oracle.train(lowbit.adam(0.1), params)
    assert lowbit.summary(state).bits_per_weight == 16.5
    assert oracle.error(actual, oracle.train(optax.adam(0.1), params)[0], params) < 0.02


def test_a_state_made_under_vmap():
    params = oracle.normal({"w": (32, 128)})

    def stepped(tx, scale):
        return tx.update(optax.tree.scale(scale, params), tx.init(params), params)[1]

    tx, scales = lowbit.adam(0.1), jnp.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
    state, plain = (jax.vmap(jax.vmap(lambda x, tx=tx: stepped(tx, x)))(scales) for tx in (tx, optax.adam(0.1)))
    one, many = lowbit.summary(tx.init(params)), lowbit.summary(state)
    assert (many.bytes, many.float32_bytes) == (6 * one.bytes, 6 * one.float32_bytes)
    assert many.bits_per_weight == one.bits_per_weight
    chex.assert_trees_all_equal_shapes_and_dtypes(lowbit.dequantize(state), plain)
    assert oracle.error(lowbit.dequantize(state), plain) < 0.05
