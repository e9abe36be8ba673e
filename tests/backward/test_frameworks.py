import pathlib
import runpy

import pytest

import lowbit_optax as lowbit
from tests.backward.compare import assert_same_steps, clipped
from tests.backward.frameworks import FRAMEWORKS


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_scanned_model(name):
    loss, params = FRAMEWORKS[name]()
    assert_same_steps(loss, clipped(lowbit.adamw(0.01)), params)


def test_the_example_trains():
    names = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "examples/step_in_backward.py"))
    assert names["loss"] < 0.5
    assert names["held"]["step_in_backward"] < 0.5 * names["held"]["step"]
