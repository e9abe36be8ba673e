"""Large models keep the saving on large meshes, by `state_shardings` and by their axes' names. Nothing is allocated."""

import contextlib
import warnings

import flax.linen as nn
import jax
import pytest
from jax.sharding import AxisType

import lowbit_optax as lowbit
from benchmarks import memory_table
from benchmarks.memory_table import MODELS, RULES, bits_per_weight, by_axis_names, by_state_shardings, make_mesh

MOST_BITS = {8: 19, 4: 11}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr("lowbit_optax.transforms._evenness._said", set())


def check(name, mesh, bits):
    tx = lowbit.adamw(1e-3, bits=bits)
    assert 2 * bits < bits_per_weight(by_state_shardings(tx, MODELS[name], mesh), mesh) <= MOST_BITS[bits]
    with warnings.catch_warnings(record=True, action="always") as said:
        by_names = bits_per_weight(by_axis_names(tx, MODELS[name], mesh), mesh)
    assert by_names <= MOST_BITS[bits] or (said and mesh.shape["fsdp"] > 128)


@pytest.mark.parametrize(
    ("name", "fsdp", "tensor", "bits"),
    [("Llama 70B", 512, 1, 8), ("Llama 405B", 64, 8, 4), ("Gemma 2 2B", 256, 1, 4), ("Qwen3 30B-A3B", 64, 1, 8)],
)
def test_bits_per_weight(name, fsdp, tensor, bits):
    check(name, make_mesh(fsdp, tensor), bits)


@pytest.mark.slow
@pytest.mark.parametrize("bits", MOST_BITS)
@pytest.mark.parametrize("name", MODELS)
def test_bits_per_weight_on_every_mesh(name, bits):
    for mesh in MODELS[name].meshes():
        check(name, mesh, bits)


@pytest.mark.parametrize(("name", "devices", "gigabytes"), [("Llama 70B", 512, 0.29), ("Llama 405B", 256, 3.28)])
def test_bytes_per_device(name, devices, gigabytes):
    summary = by_state_shardings(memory_table.OPTIMIZERS["8 bits"], MODELS[name], make_mesh(devices, 1))
    assert summary.device_bytes / 1e9 == pytest.approx(gigabytes, abs=0.005)
    assert f"{summary.device_bytes:,}" in repr(summary).splitlines()[-1]


def names_without_the_mesh(rules, mesh):
    """MaxText's way: `init` is traced before the mesh is in context."""
    with nn.logical_axis_rules(rules):
        state = jax.eval_shape(lowbit.adamw(1e-3).init, MODELS["Llama 8B"].params())
    return lowbit.summary(state, nn.logical_to_mesh_sharding(nn.get_partition_spec(state), mesh, RULES))


@pytest.mark.parametrize("sizes", [(64, 1), (8, 8)])
def test_the_rules_are_enough_on_64_devices(sizes, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 64)
    assert bits_per_weight(names_without_the_mesh(RULES, make_mesh(*sizes)), make_mesh(*sizes)) < 17


@pytest.mark.parametrize(("devices", "rules"), [(64, ()), (512, RULES), (1, ())], ids=["no rules", "512", "offline"])
def test_names_that_cannot_spread_the_scales_still_fit_and_say_so_once(devices, rules, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: devices)
    mesh, message = make_mesh(max(devices, 64), 1), r"up to [\d.,]+ MB .* '\w+' is split.*jax.set_mesh.*state_shardings"
    with pytest.warns(UserWarning, match=message) if devices > 1 else contextlib.nullcontext():
        first = names_without_the_mesh(rules, mesh)
    assert names_without_the_mesh(rules, mesh).device_bytes == first.device_bytes < first.bytes / 8


def test_an_explicit_axis_that_divides_no_axis_of_the_scales_says_so():
    tx, model = lowbit.adamw(1e-3), MODELS["Llama 8B"]
    with pytest.warns(UserWarning, match=r"3\.0 times an even share.*'(out|embedding)'.*smaller axes"):
        by_state_shardings(tx, model, make_mesh(512, 1, AxisType.Explicit))
    mended = make_mesh(32, 16, AxisType.Explicit)
    params = nn.unbox(model.params())
    specs = nn.logical_to_mesh_sharding(nn.get_partition_spec(model.params()), mended, [("embed", mended.axis_names)])
    summary = lowbit.summary(jax.eval_shape(tx.init, params), lowbit.state_shardings(tx, params, specs))
    assert bits_per_weight(summary, mended) < 17
