"""What XLA makes of a whole step, compiled for described H100s: its launches, collectives and memory."""

import re

import jax
import numpy as np
import pytest
from jax.extend.backend import get_compile_options
from jax.sharding import AxisType, NamedSharding
from jaxlib.xla_client import DeviceList

import lowbit_optax as lowbit
from benchmarks import gpu_offline
from benchmarks.gpu_code import stepper
from lowbit_optax.blocks import UnsupportedError
from tests.backends.gpu import needs
from tests.dispatch import meshes

pytestmark = needs.compiler


def floats(*shapes):
    return {f"w{i}": jax.ShapeDtypeStruct(shape, np.float32) for i, shape in enumerate(shapes)}


def lowered(tx, params, architecture="sm_90"):
    return stepper(tx).lower(*gpu_offline.described((params, jax.eval_shape(tx.init, params), params), architecture))


def kernels(compiled):
    return [line for line in gpu_offline.launches(compiled) if "mosaic_gpu" in line]


def test_hundreds_of_small_leaves_take_few_launches():
    compiled = lowered(lowbit.adamw(1e-3), floats(*[(64, 200)] * 96, *[(768,)] * 96)).compile()
    assert kernels(compiled)
    assert len(gpu_offline.launches(compiled)) <= 16


def test_a_ragged_leaf_past_32_bits_takes_one_launch_in_place():
    compiled = lowered(lowbit.adamw(1e-3, bits=4), floats((50_000, 50_257))).compile()
    assert gpu_offline.launches(compiled, large=True) == kernels(compiled)
    assert len(kernels(compiled)) == 1
    assert compiled.memory_analysis().temp_size_in_bytes < 4096


@pytest.mark.parametrize(("bits", "shape"), [(8, (4096, 4096)), (4, (768, 50257))])
def test_plain_xla_makes_no_float32_temporaries(bits, shape):
    compiled = lowered(lowbit.adamw(1e-3, bits=bits, implementation="xla"), floats(shape)).compile()
    assert not kernels(compiled)
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * np.prod(shape)


def test_a_card_before_ampere_gets_xla():
    with pytest.warns(UserWarning, match="needs an Ampere card or later, not NVIDIA T4.*plain XLA"):
        assert "mosaic_gpu" not in lowered(lowbit.sgd(0.1, momentum=0.9), floats((64, 128)), "sm_75").as_text()
    with pytest.raises(UnsupportedError, match="implementation='triton'"):
        lowered(lowbit.sgd(0.1, momentum=0.9, implementation="pallas"), floats((64, 128)), "sm_75")


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_eight_gpus_run_the_kernel_on_their_shards(axis_type):
    mesh = jax.sharding.Mesh(np.reshape(gpu_offline.devices(count=8), (2, 4)), ("x", "y"), axis_types=(axis_type,) * 2)
    specs = {"rows": jax.P(("x", "y")), "columns": jax.P(None, ("x", "y")), "both": jax.P("x", "y")}
    shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
    params = {name: jax.ShapeDtypeStruct((1024, 2048), np.float32, sharding=s) for name, s in shardings.items()}
    tx = lowbit.adamw(1e-3)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        state = jax.eval_shape(tx.init, params)
    state = jax.tree.map(lambda x, s: x.update(sharding=s), state, lowbit.state_shardings(tx, params, shardings))
    compiled = stepper(tx).lower(params, state, params).compile()
    assert not re.findall("all-gather|all-to-all|all-reduce|collective-permute", compiled.as_text())
    assert len(kernels(compiled)) == 3
    assert all(f"u8[{1024 * 2048 // 8}]" in line for line in kernels(compiled))
    assert compiled.memory_analysis().temp_size_in_bytes < 2**16


@pytest.mark.parametrize(
    ("axis_type", "bits", "shapes"),
    [
        (AxisType.Auto, 8, [(4864, 24, 896)]),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (AxisType.Explicit, 4, [(256000, 2304)]),
                (AxisType.Auto, 8, [(50257, 768)]),
                (AxisType.Auto, 4, [(64, 4, 2048, 1408)]),
                (AxisType.Explicit, 8, [(3072, 768)] * 12),
            ]
        ),
    ],
)
def test_eight_gpus_exchange_cut_blocks_in_pieces(axis_type, bits, shapes):
    mesh = jax.sharding.Mesh(np.reshape(gpu_offline.devices(count=8), (4, 2)), ("x", "y"), axis_types=(axis_type,) * 2)
    tx = lowbit.adamw(1e-3, bits=bits)
    cases = {f"w{i}": (shape, jax.P(*[None] * (len(shape) - 1), ("x", "y"))) for i, shape in enumerate(shapes)}
    params, state = meshes.described(tx, cases, mesh)
    compiled = stepper(tx).lower(params, state, params).compile()
    assert "mosaic_gpu" in compiled.as_text()
    assert meshes.largest(compiled, "all-gather") < np.prod(shapes[0]) / 1000
    assert meshes.spare_bytes(compiled, params) < 2


def test_offload_holds_at_most_two_leaves_of_state():
    # A described card has no host memory to place arguments in. So they take the CPU's labels, and XLA is called bare.
    here, card = NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "x"), jax.P()), gpu_offline.devices()[0]
    params = jax.tree.map(lambda x: x.update(sharding=here), floats(*[(2048, 2048)] * 8))
    tx = lowbit.adamw(1e-3, offload=True)
    state = jax.tree.map(
        lambda x, s: x.update(sharding=s), jax.eval_shape(tx.init, params), lowbit.state_shardings(tx, params)
    )
    module = stepper(tx).trace(params, state, params).lower(lowering_platforms=("cuda",)).compiler_ir()
    compiled = card.client.compile(module, DeviceList((card,)), get_compile_options(1, 1))
    assert "mosaic_gpu" in compiled.hlo_modules()[0].to_string()

    def size(tree):
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))

    memory = compiled.get_compiled_memory_stats()
    held = (
        memory.argument_size_in_bytes
        + memory.temp_size_in_bytes
        + memory.output_size_in_bytes
        - memory.alias_size_in_bytes
    )
    assert held - 2 * size(params) <= 2 * size(state) / len(params) + 2**16
    assert memory.host_temp_size_in_bytes == 0
