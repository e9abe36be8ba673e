import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lowbit_optax as lowbit
from tests import oracle

SHAPES = {"a": (256, 300), "b[0]": (64, 256), "c": (3, 3, 64, 64), "d": (40000,), "bias": (64,)}


def gradients(params, steps=30):
    """In b[0] the sizes within a block span twenty orders of magnitude, which no 8-bit grid covers finely."""
    spread = 10 ** np.random.default_rng(0).uniform(-6, 14, SHAPES["b[0]"]).astype(np.float32)
    for number in range(steps):
        grads = oracle.gradient(params, number)
        yield grads | {"b[0]": grads["b[0]"] * spread}


@pytest.fixture(scope="module")
def params():
    return oracle.normal(SHAPES)


@pytest.fixture(scope="module")
def advice(params):
    return lowbit.advise(optax.adam(1e-3), params, gradients(params), max_error=0.03)


def test_names_the_layer_that_quantizes_badly(advice):
    assert (advice.rules, advice.default) == ({"b[[]0]": 16}, 8)
    assert str(advice).splitlines()[1].startswith("b[0]")


def test_the_sample_predicts_the_whole_and_the_printed_rule_works(advice, params):
    tx = lowbit.adam(1e-3, bits=eval(str(advice).splitlines()[-1].removeprefix("bits=")))
    updates = []
    for each in (tx, optax.adam(1e-3)):
        stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *gradients(params))
        updates.append(jax.lax.scan(lambda state, g, tx=each: tx.update(g, state)[::-1], each.init(params), stacked)[1])
    for path in "acd":
        assert oracle.error(updates[0][path], updates[1][path]) == pytest.approx(advice.errors[path][8], rel=0.1)
    assert oracle.error(updates[0]["b[0]"], updates[1]["b[0]"]) < 0.03
    assert lowbit.summary(tx.init(params)).bytes == advice.bytes + 2 * 4 * 64


def test_a_memory_budget_goes_to_the_worst_layer(advice, params):
    least = sum(sizes[4] for sizes in advice.sizes.values())
    tight = lowbit.advise(optax.adam(1e-3), params, gradients(params), max_bytes=least + 2 * 64 * 256)
    assert (tight.rules, tight.default) == ({"b[[]0]": 8}, 4)
    with pytest.raises(ValueError, match=f"takes {least:,} bytes"):
        lowbit.advise(optax.adam(1e-3), params, gradients(params, 2), max_bytes=least - 1)


def test_bad_input(params):
    with pytest.raises(TypeError, match="quantized already"):
        lowbit.advise(lowbit.adam(1e-3), params, [params, params])
    with pytest.raises(TypeError, match="not one tree"):
        lowbit.advise(optax.adam(1e-3), params, params)
    with pytest.raises(ValueError, match="at least two"):
        lowbit.advise(optax.adam(1e-3), params, [params])
    with pytest.raises(ValueError, match="Gradient 1 does not fit the parameters at 'd'"):
        lowbit.advise(optax.adam(1e-3), params, [params, params | {"d": params["a"]}])
    with pytest.raises(ValueError, match="'a' an update that is not finite"):
        lowbit.advise(optax.adam(1e-3), params, [params | {"a": params["a"] * np.nan}])
