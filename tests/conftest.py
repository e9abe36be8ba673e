import jax
import pytest


@pytest.fixture(params=["xla", "cpu"])
def implementation(request):
    """Each back end that can run here."""
    if request.param == "cpu" and jax.default_backend() != "cpu":
        pytest.skip("the CPU kernel needs the CPU to be the default device")
    return request.param
