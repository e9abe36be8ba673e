import functools
import importlib.util

import pytest

torch = pytest.importorskip("torch")

from lowbit_optax.blocks import UnsupportedError  # noqa: E402
from lowbit_optax.torch.launch import _jobs  # noqa: E402
from lowbit_optax.torch.state import _accumulator, _recipe  # noqa: E402

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"))
_interpreter = [
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="this stands in for a GPU, and there is a real one"),
]
TRITON = pytest.param("cpu in Triton", marks=_interpreter)
SLOW_TRITON = pytest.param("cpu in Triton", marks=[*_interpreter, pytest.mark.slow])
_cache = functools.cache(lambda route, function: functools.cache(function.__wrapped__))


@pytest.fixture
def take_route(monkeypatch):
    """Sends tensors to their kernels in the given way from now on, and returns their device."""

    def refuse(*args):
        raise UnsupportedError

    def take(route):
        monkeypatch.undo()
        if " " in route:
            monkeypatch.setattr(_recipe, "_store", _cache(route, _recipe._store))
            monkeypatch.setattr(_accumulator, "_kernels", _cache(route, _accumulator._kernels))
        if route.endswith("through DLPack"):
            monkeypatch.setattr(_jobs, "InPlace", refuse)
        if route.endswith(("through DLPack", "among XLA's work")):
            monkeypatch.delitem(_recipe.LAUNCHERS, (None, "cpu"))
        if route.endswith("in Triton"):
            monkeypatch.setitem(_recipe.LAUNCHERS, (None, "cpu"), _jobs.in_triton)
        return route.split()[0]

    return take


@pytest.fixture(params=["cpu", SLOW_TRITON, CUDA])
def device(request, take_route):
    return take_route(request.param)


@pytest.fixture(params=["cpu", "cpu through DLPack", SLOW_TRITON, CUDA])
def route(request, take_route):
    """A device, for each way that tensors reach a kernel. The middle two run CUDA's code on the CPU."""
    return take_route(request.param)


@pytest.fixture(params=[TRITON, CUDA])
def triton_route(request):
    """The way to Triton's launcher: on a GPU, or else in its interpreter."""
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
