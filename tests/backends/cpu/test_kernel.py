import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lowbit_optax as lowbit
from lowbit_optax import fusion
from lowbit_optax.backends.cpu import _abi, _kernel, _llvm, _run
from tests import oracle


def programs(tx, params):
    graph, *_ = fusion.trace(lambda p, s, g: lowbit.step(tx, g, s, p))(params, tx.init(params), params)
    return [step.program for step in fusion.schedule(graph, fusion.Memory()).steps if isinstance(step, fusion.Launch)]


@pytest.mark.parametrize(
    ("triple", "cpu", "vector_root"),
    [("x86_64-unknown-linux-gnu", "haswell", r"vsqrtps"), ("aarch64-unknown-linux-gnu", "neoverse-n1", "fsqrt\tv")],
)
@pytest.mark.parametrize(("bits", "dtype"), [(8, "bfloat16"), (4, "float16")])
def test_compiles_to_vector_code_for_other_processors(triple, cpu, vector_root, bits, dtype):
    (program,) = programs(lowbit.adamw(0.1, bits=bits), {"w": jnp.ones((32, 200), dtype)})
    target = _llvm.machine(triple, cpu)
    assembly = target.emit_assembly(_llvm.optimize(_kernel.generate(program, ragged=True, width=16), target))
    assert vector_root in assembly
    assert "zmm" not in assembly
    assert "__trunc" not in assembly and "__extend" not in assembly and "roundevenf" not in assembly
    assert target.emit_object(_llvm.optimize(_run.runtime(), target))


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler to check the header against")
def test_offsets_are_the_compilers(tmp_path):
    fields = ["CallFrame.args.args", "CallFrame.rets.rets", "CallFrame.attrs.attrs", "CallFrame.ctx", "Buffer.data"]
    fields += ["Array.data", "Api.XLA_FFI_ThreadPool_Schedule", "Metadata.api_version.minor_version", "Metadata.traits"]
    checks = [f"static_assert(offsetof(XLA_FFI_{f.replace('.', ', ', 1)}) == {_abi.offset(f)});" for f in fields]
    (tmp_path / "check.cc").write_text('#include "xla/ffi/api/c_api.h"\n' + "\n".join(checks))
    subprocess.run(
        ["c++", "-std=c++17", "-fsyntax-only", "-I", jax.ffi.include_dir(), tmp_path / "check.cc"], check=True
    )


def test_an_unknown_ffi_falls_back_to_xla(monkeypatch):
    monkeypatch.setattr(_abi, "_MAJOR", 99)
    _run.runtime.cache_clear()
    params = oracle.normal({"w": (8, 512)})
    with pytest.warns(UserWarning, match="version 99 of XLA's FFI"):
        actual, _ = oracle.train(lowbit.sgd(0.123, 0.8), params, 2)
    assert oracle.error(actual, oracle.train(optax.sgd(0.123, 0.8), params, 2)[0], params) < 0.02
    with pytest.raises(NotImplementedError, match="version 99"):
        oracle.train(lowbit.sgd(0.123, 0.8, implementation="cpu"), params, 1)


def test_threads_give_the_bits_of_one_thread(monkeypatch):
    params = oracle.normal({"w": (1500, 1001)})
    threaded = oracle.train(lowbit.adamw(0.1, bits=4), params, 3)
    jax.clear_caches()
    monkeypatch.setattr(_run, "_CHUNK", 2**22)
    np.testing.assert_array_equal(
        oracle.flat(threaded), oracle.flat(oracle.train(lowbit.adamw(0.1, bits=4), params, 3))
    )


def test_every_vector_width_gives_the_same_bits(monkeypatch):
    results = []
    for width in (16, 32):
        jax.clear_caches()
        _run._register.cache_clear()
        monkeypatch.setattr(_llvm, "vector_width", lambda width=width: width)
        results.append(oracle.flat(oracle.train(lowbit.adamw(0.1, bits=4), oracle.normal({"w": (30, 301)}))))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("seed", range(3))
def test_random_shapes_store_what_xla_reads(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(map(int, rng.integers(3, 90, rng.integers(2, 4))))
    options = {"bits": {"mu": 4, "nu": [2, 4, 8][seed]}, "min_size": 0, "block_size": int(rng.choice([8, 40, 256]))}
    params = oracle.normal({"w": shape})
    _, state = oracle.train(lowbit.adam(1.0, **options), params, 2)
    grads = oracle.like(params, 9)
    kernel, xla = (lowbit.adam(1.0, implementation=name, **options).update(grads, state)[0] for name in ("cpu", "xla"))
    assert oracle.error(kernel, xla) < 1e-5


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrowing_rounds_as_numpy_does(dtype):
    edges = [0.0, -0.0, np.inf, -np.inf, np.nan, 65520.0, 1 + 2.0**-8, 1 + 3 * 2.0**-8, 1 + 2.0**-11, 6e-8, 3.4e38]
    values = np.concatenate([edges, np.random.default_rng(0).normal(size=4096)]).astype(np.float32)
    tx = lowbit.quantize(optax.trace(1.0), bits=32, implementation="cpu")
    zeros = jnp.zeros(values.shape, dtype)
    updates, _ = tx.update(zeros, lowbit.import_state(tx, optax.TraceState(values), zeros))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(oracle.flat(updates), oracle.flat(values.astype(jnp.dtype(dtype))))
