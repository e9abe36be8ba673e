import collections
import os
import sys

import jax
import pytest

# Most tests take longer to compile than to run, and with these two settings XLA compiles three times as fast. Later
# versions lack the first. They, and --whole-grids, test what XLA makes by default.
IS_HASTY = jax.__version_info__ < (0, 11) and "--whole-grids" not in f"{sys.argv} {os.environ.get('PYTEST_ADDOPTS')}"
if IS_HASTY:
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

from tests.backends.gpu import needs  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--whole-grids", action="store_true", help="run the slow tests, and every case of those marked grid"
    )


def pytest_collection_modifyitems(config, items):
    """Of each grid, keeps a few cases in which every value of every argument occurs. Drops what is slow."""
    grids, dropped = collections.defaultdict(list), set()
    for item in items:
        if item.get_closest_marker("grid") and not config.getoption("whole_grids"):
            grids[item.function].append(item)
        if item.get_closest_marker("slow") and not config.getoption("whole_grids"):
            dropped.add(item)
    for cases in grids.values():
        unseen = {item: {(name, repr(value)) for name, value in item.callspec.params.items()} for item in cases}
        while unseen and (values := unseen[best := max(unseen, key=lambda item: len(unseen[item]))]):
            unseen = {item: left - values for item, left in unseen.items() if item is not best}
        dropped.update(unseen)
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(autouse=True)
def compile_quickly(request):
    if IS_HASTY:
        jax.config.update("jax_disable_most_optimizations", not request.node.get_closest_marker("long_running"))


@pytest.fixture(
    params=["xla", "cpu", pytest.param("pallas", marks=needs.pallas), pytest.param("triton", marks=needs.triton)]
)
def implementation(request):
    """Each back end that can run here. Without a GPU, the GPU kernels run in their interpreters."""
    if request.param == "cpu" and jax.default_backend() != "cpu":
        pytest.skip("the CPU kernel needs the CPU to be the default device")
    if request.param == "pallas":
        request.getfixturevalue("no_races")
    return request.param


@pytest.fixture
def no_races(capsys):
    """Fails the test if Pallas's interpreter finds a race, which before jax 0.12 it only prints."""
    yield
    jax.effects_barrier()
    assert "RACE DETECTED" not in capsys.readouterr().out
