import pathlib
import runpy

import jax
import pytest

from tests import oracle

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
STATES = {
    "linen_train_state": lambda names: names["state"].opt_state,
    "nnx_optimizer": lambda names: names["optimizer"].opt_state,
    "equinox_module": lambda names: names["state"],
}


@pytest.mark.parametrize("name", STATES)
def test_example_trains(name):
    names = runpy.run_path(f"{EXAMPLES}/{name}.py")
    state, leaf = STATES[name](names), "weight" if name == "equinox_module" else "kernel"
    assert names["loss"] < 0.1
    assert oracle.bits_of(state, f"hidden/{leaf}") == {"mu": 4, "nu": 4}
    assert oracle.bits_of(state, f"head/{leaf}") == {"mu": 32, "nu": 32}
    if name != "equinox_module":
        assert oracle.bits_of(state, "embed/stable_embedding") == {"mu": 32, "nu": 32}
        (codes,) = jax.tree.leaves(state.inner[0].nu["hidden"]["kernel"])
        assert codes.addressable_shards[0].data.size == 64 * 48
