"""Broadcasts and reductions that are done around a kernel, a piece at a time, give what XLA's whole ones do."""

import jax
import pytest

import lowbit_optax as lowbit
from lowbit_optax.dispatch import _wide
from lowbit_optax.fusion import _fuse, _regions, _schedule
from tests import oracle


@pytest.mark.grid
@pytest.mark.parametrize("bits", ["rank1", "factored"])
@pytest.mark.parametrize("shape", [(37, 200), (5, 24, 128), (3, 8, 4, 64)], ids=str)
@pytest.mark.parametrize("on_cpu", [False, True])
def test_pieces_change_nothing(bits, shape, on_cpu, monkeypatch):
    def train():
        jax.clear_caches()
        params, state = oracle.train(lowbit.adam(0.1, bits=bits), start, 3)
        return params, lowbit.dequantize(state)[0].nu

    start = oracle.normal(shape)
    monkeypatch.setattr(_fuse, "is_on_one_cpu", lambda arrays: on_cpu)
    expected = train()
    for module in (_regions, _schedule):
        monkeypatch.setattr(module, "SMALL", 1000)
    monkeypatch.setattr(_wide, "_LEAST_SIZE", 1000)
    actual = train()
    jax.clear_caches()
    assert oracle.error(actual[0], expected[0], start) < 2e-3 and oracle.error(actual[1], expected[1]) < 2e-3
