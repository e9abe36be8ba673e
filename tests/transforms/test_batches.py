"""Under `vmap` one kernel call serves every member, and gives each what it would get alone."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import lowbit_optax as lowbit
from tests import oracle

SHAPES = {"matrix": (32, 200), "bias": (3,)}


@pytest.mark.parametrize(
    ("options", "dtype"), [({"bits": 4}, "bfloat16"), pytest.param({}, "float32", marks=pytest.mark.slow)], ids=str
)
def test_members_with_their_own_rates_and_step_counts(options, dtype):
    def advance(rate, count, params, grads):
        tx = lowbit.quantize(optax.adam(rate), **options)
        return lowbit.step(tx, grads, tx.init(params)._replace(dither_step=count), params)

    params, grads = (oracle.normal(SHAPES, seed, jnp.dtype(dtype)) for seed in (0, 1))
    own = jnp.array([0.1, 0.2, 0.3]), jnp.array([0, 5, 9], jnp.uint32)
    own += (jax.tree.map(lambda x: jnp.stack([x, 2 * x, -x]), params),)
    batched = jax.jit(jax.vmap(advance, (0, 0, 0, None)))
    assert "stablehlo.while" not in batched.lower(*own, grads).as_text()
    together, alone = batched(*own, grads), jax.jit(advance)
    for i in range(3):
        member, actual = jax.tree.map(lambda x, i=i: x[i], (own, together))
        chex.assert_trees_all_equal(actual, alone(*member, grads))
        assert oracle.error(actual[0], member[2]) > 0.05
