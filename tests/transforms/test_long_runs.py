"""A short form of `python -m benchmarks.long_runs`."""

import jax
import numpy as np
import pytest

from benchmarks.long_runs import REGIMES, TOLERANCES, relative_sizes

pytestmark = pytest.mark.long_running
# These need the full run to differ from plain noise, or to have any gradient.
SLOW = {"One step in 3,000", "Half sleep for 20,000 steps at a time", "Fading"}


@pytest.mark.parametrize("implementation", ["xla", "cpu"])
def test_adams_step_keeps_its_size(implementation):
    if implementation == "cpu" and jax.default_backend() != "cpu":
        pytest.skip("the CPU kernel needs the CPU to be the default device")
    regimes = [regime for regime in REGIMES if regime not in SLOW]
    for bits, sizes in relative_sizes(regimes, 8000, blocks=4, implementation=implementation).items():
        for regime, by_block in zip(regimes, sizes):
            assert abs(by_block.mean() - 1) <= TOLERANCES[bits], (regime, bits)
            assert np.abs(by_block - 1).max() <= 2 * TOLERANCES[bits], (regime, bits)  # One block is a small sample.


def test_dead_weights_leave_their_neighbours_grid_when_the_moments_are_not_pooled():
    assert abs(relative_sizes(["Half die"], 60_000, blocks=4, b1=0.99)[4].mean() - 1) <= TOLERANCES[4]
