"""Marks that skip a test where something that it needs is missing, and say what."""

import importlib.util

import jax
import pytest

from benchmarks import gpu_offline

ON_GPU = jax.default_backend() == "gpu"


def _unless(lack):
    return pytest.mark.skipif(bool(lack), reason=str(lack))


_old_jax = jax.__version_info__ < (0, 11, 2) and "the Pallas kernels need jax 0.11.2 or later"
_has_gpu = ON_GPU and "this test stands in for a GPU, and there is a real one"

pallas = _unless(_old_jax)
triton = _unless(importlib.util.find_spec("jax_triton") is None and "jax-triton is not installed")
gpu = _unless(not ON_GPU and "there is no GPU")
no_gpu = _unless(_has_gpu)
compiler = _unless(_old_jax or _has_gpu or gpu_offline.missing())
