"""Triton's kernels on torch's own tensors: on a GPU, or else through the same code in Triton's interpreter."""

import re
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lowbit_optax.torch as lowbit
from benchmarks.speed_shapes import MODELS
from lowbit_optax.backends import KernelError, tiles, triton
from lowbit_optax.backends.triton import _table
from lowbit_optax.torch.launch import _batch, _jobs, _kernels
from tests.torch.helpers import MATRIX, VECTOR, assert_same, error, flat, give_gradients, train, weights

pytest.importorskip("triton")
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
WHOLE = (40, 128)


@pytest.fixture
def no_dlpack(monkeypatch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_jobs.ThroughDLPack, "__init__", lambda *_: pytest.fail("The step went through DLPack."))
        yield


@pytest.fixture
def fresh_kernels():
    _batch._table.cache_clear()
    _kernels.launcher.cache_clear()
    yield
    _batch._table.cache_clear()
    _kernels.launcher.cache_clear()


@pytest.fixture
def launches():
    """The kernel of each launch, none of which is made."""
    made = []

    def launcher(program, tile, edges, device):
        return lambda *_: made.append(tiles.table_kernel(program, tile, edges))

    _batch._table.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_kernels, "launcher", launcher)
        yield made
    _batch._table.cache_clear()


def slow(*arguments):
    return pytest.param(*arguments, marks=() if torch.cuda.is_available() else pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "dtype", "arguments"),
    [
        (lowbit.AdamW, torch.float32, {}),
        (lowbit.SGD, torch.bfloat16, {}),
        slow(lowbit.LAMB, torch.float32, {"weight_decay": 0.1}),
        slow(lowbit.AdamW, torch.bfloat16, {"bits": 4}),
        slow(lowbit.Adam, torch.float16, {"amsgrad": True, "weight_rounding": "kahan"}),
        slow(lowbit.AdamW, torch.bfloat16, {"bits": 2, "weight_rounding": "residual8"}),
        slow(lowbit.LARS, torch.float32, {"trust_coefficient": 0.5}),
        slow(lowbit.AdEMAMix, torch.float32, {"t_alpha": 5, "t_beta3": 5}),
        slow(lowbit.Lion, torch.float32, {"bits": "fp8"}),
        slow(lowbit.RMSprop, torch.float32, {"momentum": 0.5, "bits": 16}),
        slow(lowbit.Adagrad, torch.float32, {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    ],
)
def test_steps_are_the_cpu_kernels(kind, dtype, arguments, triton_route, take_route, no_dlpack):
    def run(device):
        params = weights(*shapes, device=device, dtype=dtype)
        train(kind([{"params": params[::2]}, {"params": params[1::2], "lr": 0.03}], 0.1, **arguments), 3)
        return [flat([param]) for param in params]

    shapes = [MATRIX, VECTOR, (33, 131), (), *[WHOLE, (600, 1000), (1024, 1024)] * (triton_route == "cuda")]
    expected, starts = run("cpu"), weights(*shapes, dtype=dtype)
    for actual, wanted, start in zip(run(take_route(triton_route)), expected, starts):
        # A last bit tips a code now and then. A wrong block, of which the least leaf has 64, would give 0.1.
        assert error(actual, wanted, flat([start])) < 0.01


@pytest.mark.parametrize("offset", [1, slow(2), slow(4), slow(32)])
def test_views_at_any_offset_are_stepped_in_place(offset, triton_route, take_route):
    device = take_route(triton_route)
    expected = train(lowbit.AdamW(weights(WHOLE, device=device)), 2)
    (source,) = weights(WHOLE, device=device)
    buckets = [torch.full((offset + source.numel() + 8,), 7.0, device=device) for _ in range(2)]
    param, gradient = (bucket[offset:-8].view(WHOLE) for bucket in buckets)
    param = torch.nn.Parameter(param.copy_(source.detach()))
    optimizer = lowbit.AdamW([param])
    for step in range(2):
        give_gradients([source], step)
        param.grad = gradient.copy_(source.grad)
        with Operations() as seen:
            optimizer.step()
        assert not seen.touching(param, gradient)
    assert_same(flat([param]), expected)
    assert (torch.cat([buckets[0][:offset], buckets[0][-8:]]) == 7).all()


class Operations(TorchDispatchMode):
    """Records each of torch's operations, with the storage of its tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((str(function), [x.untyped_storage().data_ptr() for x in args if torch.is_tensor(x)]))
        return function(*args, **kwargs or {})

    def touching(self, *tensors):
        storages = {x.untyped_storage().data_ptr() for x in tensors}
        return [name for name, used in self.calls if storages.intersection(used) and "is_pinned" not in name]


def test_300_small_parameters_take_few_launches_and_no_copies(triton_route, take_route, launches):
    # Few shapes, since each is traced for. They have rows of every kind, and are on both sides of min_size.
    shapes = [WHOLE, MATRIX, (33, 131), VECTOR, (1024,)] * 60
    params = weights(*shapes, device=take_route(triton_route))
    optimizer = lowbit.AdamW([{"params": params[:150]}, {"params": params[150:], "weight_decay": 0}])
    train(optimizer, 1)
    give_gradients(params, 1)
    launches.clear()
    with Operations() as seen:
        optimizer.step()
    assert 0 < len(launches) <= 16
    state = [x for entry in optimizer.state_dict()["state"].values() for x in entry.values()]
    assert not seen.touching(*params, *state, *(param.grad for param in params))
    # The one copy sends the table. Reading a tensor's value, which would wait for the device, is an operation too.
    others = [name for name, _ in seen.calls if not re.search("profiler|empty|detach", name)]
    assert others == ["aten.copy_.default"]


@pytest.mark.parametrize("architecture", [80, 90, "gfx942"])
def test_the_kernels_compile(architecture, take_route, launches):
    take_route("cpu in Triton")
    train(lowbit.AdamW(weights(WHOLE, dtype=torch.bfloat16), bits=4), 1)
    assert len(launches) == 3
    for kernel in launches:
        assert triton.compiled(kernel, architecture).asm["hsaco" if architecture == "gfx942" else "cubin"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (r"\1tl.where((tl.program_id(0) == 1) & (tl.arange(0, \2.shape[0]) == 3), \2 + 2**20, \2),", "got 1 of"),
        (r"\1tl.no_such_thing(\2),", "failed"),
    ],
    ids=["one wrong value", "no build"],
)
def test_a_faulty_kernel_is_refused_before_it_writes(fault, message, triton_route, take_route, fresh_kernels):
    def source(kernel, target):
        *body, last = real(kernel, target).splitlines(keepends=True)
        is_main = any(op.name == "reduce_max" for op in kernel.ops)
        return "".join(body) + (re.sub(r"(.*, )(v\d+),", fault, last) if is_main else last)

    real, params = _table.source, weights(VECTOR, WHOLE, device=take_route(triton_route))
    optimizer, before = lowbit.SGD(params, momentum=0.9), flat(params)
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(KernelError, match=f"(?s){message}.*implementation='xla'"),
    ):
        patch.setattr(_table, "source", source)
        train(optimizer, 1)
    assert_same(flat(params), before)
    assert not any(state["step"] for state in optimizer.state.values())


OPENS_NO_GPU = """
import jax, jax.extend.backend, torch
import lowbit_optax.torch as lowbit

opened = []
jax.extend.backend.register_backend_factory("card", lambda: opened.append(1), fail_quietly=True)
device, options = ("cuda", {}) if torch.cuda.is_available() else ("cpu", {"implementation": "triton"})
if device == "cpu":
    torch.cuda.is_initialized = lambda: True
param = torch.ones(40, 128, device=device, requires_grad=True)
param.grad = torch.ones_like(param)
theirs, ours = torch.optim.SGD([param], 0.1, 0.5), lowbit.SGD([param], 0.1, 0.5, **options)
theirs.step()
ours.load_state_dict(theirs.state_dict())
ours.step()
ours.summary()
assert torch.allclose(param, torch.tensor(0.75), atol=0.002), param
assert not opened
assert jax.default_backend() == {"cuda": "gpu", "cpu": "cpu"}[device] and opened
"""


def test_jax_opens_no_gpu_and_is_left_as_new(triton_route, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    subprocess.run([sys.executable, "-c", OPENS_NO_GPU], check=True)


THEN_NEEDS_XLA = """
import torch, lowbit_optax.torch as lowbit

def change(kind):
    param = torch.nn.Parameter(torch.eye(40, 128, device="cuda"))
    param.grad = param.detach().clone()
    kind([param], 0.1).step()
    return param - param.grad

for name in ("SGD", "Muon", "AdamW"):
    torch.testing.assert_close(change(getattr(lowbit, name)), change(getattr(torch.optim, name)), atol=0.005, rtol=0)
"""


@cuda
def test_jax_opens_cuda_when_a_rule_needs_xla():
    subprocess.run([sys.executable, "-c", THEN_NEEDS_XLA], check=True)


@cuda
def test_a_cuda_step_does_not_wait():
    params = weights(*MODELS["tiny"], WHOLE, device="cuda")
    optimizer = lowbit.LAMB(params)
    train(optimizer, 2)
    torch.cuda._sleep(2**30)
    for _ in range(3):
        optimizer.step()
    assert not torch.cuda.current_stream().query()


@cuda
def test_fsdp2_on_cuda(tmp_path):
    from torch.distributed.fsdp import fully_shard

    def run(wrap):
        torch.manual_seed(0)
        net = wrap(torch.nn.Sequential(torch.nn.Linear(136, 65), torch.nn.Linear(65, 3)).cuda())
        optimizer, inputs = lowbit.AdamW(net.parameters(), 0.01), torch.randn(16, 136, device="cuda")
        for _ in range(5):
            optimizer.zero_grad()
            (loss := net(inputs).square().mean()).backward()
            optimizer.step()
        return loss.item()

    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert run(fully_shard) == pytest.approx(run(lambda net: net), rel=0.01)
    finally:
        torch.distributed.destroy_process_group()
