"""Every optimizer, format and weight mode gets a kernel, chosen by the platform being lowered for."""

import importlib.metadata
import itertools
import os
import re

import jax
import pytest

import lowbit_optax as lowbit
from benchmarks.gpu_code import stepper
from lowbit_optax.blocks import UnsupportedError
from tests.backends.gpu import needs

OPTIMIZERS = ["adam", "adamw", "ademamix", "amsgrad", "lion", "rmsprop", "adagrad", "lamb", "lars", "muon", "sgd"]
WITH_NORMS = ("lamb", "lars", "muon")
FORMATS = [8, 4, 2, 16, "fp8", "bfloat16"]
WEIGHTS = [("float32", "stochastic"), ("bfloat16", "stochastic"), ("bfloat16", "kahan"), ("float16", "residual8")]
WEIGHTS += [("bfloat16", "nearest")]


def lowered(tx, platform="cuda", dtype="float32"):
    params = {"w": jax.ShapeDtypeStruct((128, 384), dtype)}
    traced = stepper(tx).trace(params, jax.eval_shape(tx.init, params), params)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def assert_all_in_kernels(text, kernel, has_norms=False):
    assert kernel in text
    large = r"stablehlo\.(\w+) .*tensor<(?:128x384|128x3x128|128x192)x(\w+)>$"
    outside = {pair for pair in re.findall(large, text, re.MULTILINE) if pair[0] not in ("reshape", "custom_call")}
    assert not {name for name, dtype in outside if dtype.startswith("ui") or not has_norms}


@needs.pallas
@pytest.mark.filterwarnings("error")
@pytest.mark.grid
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("bits", FORMATS)
@pytest.mark.parametrize("weights", WEIGHTS, ids=str)
def test_mosaic_is_the_default_for_cuda(name, bits, weights):
    tx = getattr(lowbit, name)(
        1e-3, bits=bits, weight_rounding=weights[1], **({"momentum": 0.9} if name == "sgd" else {})
    )
    assert_all_in_kernels(lowered(tx, dtype=weights[0]), "mosaic_gpu", name in WITH_NORMS)


@needs.pallas
@pytest.mark.filterwarnings("error")
def test_anyprecision_adamw():
    tx = lowbit.anyprecision_adamw(1e-3, use_kahan_summation=True)
    assert_all_in_kernels(lowered(tx, dtype="bfloat16"), "mosaic_gpu")


@needs.triton
def test_triton():
    assert_all_in_kernels(lowered(lowbit.adamw(1e-3, implementation="triton")), "triton_kernel_call")
    assert os.environ.get("TRITON_CACHE_DIR") != ""  # Or torch could no longer compile.


@needs.pallas
@pytest.mark.parametrize(("bits", "weights"), list(zip(FORMATS, itertools.cycle(WEIGHTS))), ids=str)
def test_tpu(bits, weights):
    tx = lowbit.adamw(1e-3, bits=bits, weight_rounding=weights[1], implementation="pallas")
    assert "tpu_custom_call" in lowered(tx, "tpu", weights[0])


@pytest.mark.parametrize("platform", ["tpu", "rocm"])
def test_other_platforms_get_xla(platform):
    assert "custom_call" not in lowered(lowbit.sgd(1e-3, momentum=0.9), platform)


@pytest.mark.parametrize(("platform", "implementation"), [("rocm", "pallas"), ("tpu", "triton"), ("cuda", "cpu")])
def test_a_back_end_for_another_platform_is_refused(platform, implementation):
    with pytest.raises(UnsupportedError, match=f"{implementation}.* cannot run on"):
        lowered(lowbit.sgd(1e-3, momentum=0.9, implementation=implementation), platform)


def test_an_old_jax_gets_xla_and_is_told_why(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.warns(UserWarning, match=r"need jax 0\.11\.2 or later.*plain XLA"):
        assert "mosaic_gpu" not in lowered(lowbit.sgd(1e-3, momentum=0.81))
    with pytest.raises(UnsupportedError, match=r"need jax 0\.11\.2 or later"):
        lowered(lowbit.sgd(1e-3, momentum=0.81, implementation="pallas"))


@needs.pallas
def test_a_block_too_long_for_registers_is_refused():
    with pytest.raises(UnsupportedError, match="up to 1024 elements, not 2048"):
        lowered(lowbit.sgd(1e-3, momentum=0.9, block_size=2048, implementation="pallas"))


@pytest.mark.parametrize("version", ["0.4.1", None])
def test_the_wrong_jax_triton_is_told_the_right_one(version, monkeypatch):
    def installed(package):
        if package != "jax-triton":
            return jax.__version__
        if version is None:
            raise importlib.metadata.PackageNotFoundError(package)
        return version

    monkeypatch.setattr(importlib.metadata, "version", installed)
    with pytest.raises(UnsupportedError, match=r"jax-triton .*installed\..* needs jax-triton 0\.3\.1 and triton 3\.6"):
        lowered(lowbit.sgd(1e-3, momentum=0.82, implementation="triton"))


@needs.no_gpu
@pytest.mark.parametrize("implementation", ["pallas", "triton"])
def test_the_interpreters_refuse_shards(implementation):
    tx, params = lowbit.sgd(1e-3, momentum=0.9, implementation=implementation), jax.numpy.ones((64, 128))
    mesh = jax.sharding.Mesh(jax.devices()[:1], "x")
    on_shards = jax.shard_map(
        lambda p: lowbit.step(tx, p, tx.init(p), p)[0], mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    with pytest.raises(UnsupportedError, match="one device only"):
        jax.jit(on_shards)(params)
