import jax
import pytest

from tests.gpu import needs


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
