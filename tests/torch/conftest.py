import functools

import pytest

torch = pytest.importorskip("torch")

from lowbit_optax.blocks import UnsupportedError  # noqa: E402
from lowbit_optax.torch import _jobs, _recipe  # noqa: E402

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"))
_dlpack_stores = functools.cache(_recipe._store.__wrapped__)


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", "cpu through DLPack", CUDA])
def route(request, monkeypatch):
    """A device, for each way that tensors reach a kernel. The second runs CUDA's code on the CPU."""

    def refuse(*args):
        raise UnsupportedError

    if request.param == "cpu through DLPack":
        monkeypatch.setattr(_jobs, "InPlace", refuse)
        monkeypatch.setattr(_recipe, "_store", _dlpack_stores)
    return request.param.split()[0]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
