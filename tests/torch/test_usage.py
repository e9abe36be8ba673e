"""What torch's users do with an optimizer."""

import copy
import pathlib
import pickle
import re
from unittest import mock

import jax
import pytest
import torch

import lowbit_optax
import lowbit_optax.torch as lowbit
from lowbit_optax import fusion
from lowbit_optax.torch.launch import _in_place
from tests.torch.helpers import MATRIX, VECTOR, assert_same, error, flat, give_gradients, train, weights


def model(device="cpu"):
    torch.manual_seed(0)
    layers = {"embed": torch.nn.Embedding(*MATRIX), "head": torch.nn.Linear(*MATRIX[::-1], bias=False)}
    return torch.nn.ModuleDict(layers).to(device)


def loss(net):
    tokens = torch.arange(MATRIX[0], device=net.embed.weight.device)
    return torch.nn.functional.cross_entropy(net.head(net.embed(tokens)), tokens.flip(0))


def exact_names(optimizer):
    return {row.path for row in optimizer.summary().rows if row.format == "float32"}


@pytest.fixture
def compilations():
    events = []

    def listen(event, duration, **_):
        if "backend_compile" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    with mock.patch.object(fusion, "trace", lambda f, trace=fusion.trace: events.append(f) or trace(f)):
        yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_writes_to_hyperparameters_apply_and_compile_nothing(route, compilations):
    def run(kind, **options):
        optimizer = kind(weights((3, 5), device=route), **options)
        train(optimizer, 1)
        first, group = len(compilations), optimizer.param_groups[0]
        for step in range(1, 20):
            group.update(lr=torch.tensor(0.01 * step), betas=(0.5 + step / 50, 0.99), eps=step / 100, weight_decay=step)
            result = train(optimizer, 1, step)
        return result, first

    actual, first = run(lowbit.AdamW, bits=32, block_size=24)  # which no other test has traced
    assert 0 < first == len(compilations)
    torch.testing.assert_close(actual, run(torch.optim.AdamW, foreach=False)[0], rtol=1e-4, atol=1e-6)


def test_an_average_that_becomes_slow_is_widened(device):
    def run(kind, **options):
        optimizer = kind(weights(MATRIX, device=device), **options)
        train(optimizer, 5)
        size = sum(x.nbytes for state in optimizer.state.values() for x in state.values())
        optimizer.param_groups[0]["betas"] = (0.999, 0.999)
        result = train(optimizer, 300, 5)
        return result, sum(x.nbytes for state in optimizer.state.values() for x in state.values()) / size

    actual, growth = run(lowbit.AdamW, bits=4)
    assert growth > 1.3
    assert error(actual, run(torch.optim.AdamW)[0], flat(weights(MATRIX))) < 0.2


def test_missing_gradients_late_groups_and_late_momentum(route):
    def run(kind, **options):
        params = weights(VECTOR, VECTOR, VECTOR, (), (0, 3), device=route)
        params[2].requires_grad_(False)
        optimizer = kind(params[1:], lr=0.1, **options)
        for step in range(12):
            if step == 4:
                optimizer.add_param_group({"params": params[0], "lr": 0.3})
            if step == 6 and "momentum" in optimizer.defaults:
                optimizer.param_groups[0]["momentum"] = 0.9
            give_gradients(params, step)
            params[2].grad = params[step % 2].grad = None
            optimizer.step()
        assert params[2] not in optimizer.state
        return flat(params)

    torch.testing.assert_close(run(lowbit.AdamW), run(torch.optim.AdamW), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(run(lowbit.SGD), run(torch.optim.SGD), rtol=1e-4, atol=1e-5)


def test_more_parameters_than_one_call_takes(take_route):
    take_route("cpu among XLA's work")
    shapes = [VECTOR] * (_in_place._TABLE_SIZE // 4)
    torch.testing.assert_close(train(lowbit.AdamW(weights(*shapes)), 2), train(torch.optim.AdamW(weights(*shapes)), 2))


def test_weights_keep_their_storage_and_gradients_their_values(route):
    (param,) = weights(MATRIX, device=route)
    optimizer, address = lowbit.AdamW([param]), param.data_ptr()
    give_gradients([param], 0)
    gradient, pending = param.grad.clone(), param.square().sum()
    optimizer.step()
    assert param.data_ptr() == address
    assert_same(param.grad, gradient)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.backward()


def test_gradients_may_be_zeroed_and_weights_replaced_between_steps(route):
    expected = train(lowbit.AdamW(weights(MATRIX, device=route)), 6)
    (param,) = weights(MATRIX, device=route)
    optimizer = lowbit.AdamW([param])
    for step in range(6):
        train(optimizer, 1, step)
        optimizer.zero_grad(set_to_none=False)
        if step % 2:
            param.data = param.data.clone()
            optimizer.state[param] = {key: x.clone() for key, x in optimizer.state[param].items()}
    assert_same(flat([param]), expected)


LAYOUTS = {
    "transposed": lambda x: x.T.contiguous().T,
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_in_memory_changes_nothing(layout, route):
    expected = train(lowbit.AdamW(weights(MATRIX, device=route)), 3)
    param = torch.nn.Parameter(LAYOUTS[layout](weights(MATRIX, device=route)[0].detach()))
    optimizer, place = lowbit.AdamW([param]), (param.data_ptr(), param.stride())
    for step in range(3):
        give_gradients([param], step)
        param.grad = LAYOUTS[layout](param.grad)
        optimizer.step()
    assert (param.data_ptr(), param.stride()) == place
    assert_same(flat([param]), expected)


def test_channels_last(device):
    (param,) = weights((32, 16, 3, 3), device=device)
    other = torch.nn.Parameter(param.detach().contiguous(memory_format=torch.channels_last))
    assert_same(train(lowbit.AdamW([other]), 3), train(lowbit.AdamW([param]), 3))
    assert other.is_contiguous(memory_format=torch.channels_last)


def test_a_tied_weight_is_stepped_once():
    (param,) = weights(MATRIX)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = lowbit.AdamW([param, param])
    give_gradients([param], 0)
    optimizer.step()
    assert_same(flat([param]), train(lowbit.AdamW(weights(MATRIX)), 1))
    optimizer.load_state_dict(optimizer.state_dict())


def test_closures_and_grad_scaler(device):
    plain, scaled = model(device), model(device)
    optimizer = lowbit.AdamW(plain.parameters())

    def closure():
        optimizer.zero_grad()
        (value := loss(plain)).backward()
        return value

    with torch.no_grad():
        losses = [optimizer.step(closure).item() for _ in range(3)]
    assert losses[0] > losses[1] > losses[2]
    optimizer, scaler = lowbit.AdamW(scaled.parameters()), torch.amp.GradScaler(device, init_scale=1024)
    for factor in (1, float("inf"), 1, 1):
        optimizer.zero_grad()
        scaler.scale(loss(scaled) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same(flat(scaled.parameters()), flat(plain.parameters()))


def test_stepping_during_backward(device):
    ordinary, eager = model(device), model(device)
    optimizer = lowbit.AdamW(ordinary.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        loss(ordinary).backward()
        optimizer.step()
    optimizer = lowbit.AdamW(eager.embed.parameters())
    held = []
    eager.embed.weight.register_hook(lambda _: held.append(eager.head.weight.grad))
    with optimizer.step_in_backward():
        optimizer.add_param_group({"params": eager.head.parameters()})
        for _ in range(3):
            loss(eager).backward()
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
    assert held == [None] * 3
    loss(eager).backward()
    assert eager.head.weight.grad is not None
    assert_same(flat(eager.parameters()), flat(ordinary.parameters()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_optimizer_carries_on(duplicate):
    params = weights(MATRIX, MATRIX)
    optimizer = lowbit.AdamW(params, bits=4, full_precision=params[0])
    train(optimizer, 2)
    assert_same(train(duplicate(optimizer), 2), train(optimizer, 2))


def test_full_precision_by_name_tensor_module_and_group():
    net = model()
    embed, head = ([pair] for pair in net.named_parameters())
    optimizers = [
        lowbit.AdamW(net.named_parameters(), full_precision="embed.*"),
        lowbit.AdamW(net.named_parameters(), full_precision=[net.embed.weight]),
        lowbit.AdamW(net.named_parameters(), full_precision=net.embed),
        lowbit.AdamW(net.named_parameters(), bits=lowbit_optax.by_path({"*embed*": 32})),
        lowbit.AdamW([{"params": head}, {"params": embed}], full_precision=["embed.weight"]),
        lowbit.AdamW([{"params": head}, {"params": embed, "bits": 32}]),
        lowbit.AdamW([{"params": head}, {"params": embed, "full_precision": net.embed.weight}]),
        lowbit.AdamW([{"params": head, "full_precision": False}, {"params": embed}], full_precision=True),
    ]
    for optimizer in optimizers:
        train(optimizer, 1)
        optimizer.load_state_dict(optimizer.state_dict())
        assert exact_names(optimizer) == {"embed.weight"}
        assert optimizer.state[net.embed.weight]["exp_avg"].dtype == torch.float32
        assert sum(x.nbytes for x in optimizer.state[net.head.weight].values()) < 2.5 * net.head.weight.numel()


def test_options_written_to_a_group_apply():
    (param,) = weights(MATRIX)
    optimizer = lowbit.AdamW([param], bits=32)
    train(optimizer, 1)
    optimizer.param_groups[0]["bits"] = 4
    train(optimizer, 1)
    assert sum(x.nbytes for x in optimizer.state[param].values()) < 1.5 * param.numel()
    assert optimizer.state[param]["step"] == 2


def test_stable_embedding():
    layer = copy.deepcopy(lowbit.StableEmbedding(*MATRIX, padding_idx=1, device="meta")).to_empty(device="cpu")
    layer.reset_parameters()
    layer.norm.reset_parameters()
    assert 0.9 < layer.weight.abs().max() / (6 / sum(MATRIX)) ** 0.5 <= 1
    assert not layer.weight[1].any()
    assert "weight" in exact_names(lowbit.AdamW(layer.named_parameters()))
    rows = layer.bfloat16()(torch.tensor([0, 2]))
    assert rows.dtype == torch.bfloat16
    torch.testing.assert_close(rows.float().std(-1, correction=0), torch.ones(2), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (lowbit.AdamW, {"full_precision": "embd.weight"}, "nearest paths.*embed.weight"),
        (lowbit.AdamW, {"full_precision": torch.ones(3)}, "not among"),
        (lowbit.AdamW, {"bits": 5}, "Unknown format 5"),
        (lowbit.AdamW, {"lr": float("nan")}, "lr must be"),
        (lowbit.AdamW, {"betas": (0.9, 1.0)}, "betas must be"),
        (lowbit.AdamW, {"optim_bits": 8}, "Use bits"),
        (lowbit.AdamW, {"momentum": 0.9}, "Unexpected argument 'momentum'"),
        (lowbit.AdamW, {"capturable": True}, "capturable"),
        (lowbit.SGD, {"nesterov": True}, "needs a momentum"),
        (lowbit.Muon, {"adjust_lr_fn": "other"}, "adjust_lr_fn"),
        (lowbit.AnyPrecisionAdamW, {"bits": 8}, "in place of bits"),
        (lowbit.AnyPrecisionAdamW, {"variance_dtype": torch.int8}, "variance_dtype"),
    ],
)
def test_bad_arguments_are_refused_at_once(kind, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind(model().named_parameters(), **arguments)


def test_bad_parameters_are_refused_at_once():
    with pytest.raises(ValueError, match="named_parameters"):
        lowbit.AdamW(model().parameters(), full_precision="*")
    with pytest.raises(TypeError, match=r"'embed\.weight' is torch\.float8_e5m2"):
        lowbit.AdamW(model().to(torch.float8_e5m2).named_parameters())
    optimizer = lowbit.Muon(weights(MATRIX))
    with pytest.raises(ValueError, match="matrices only"):
        optimizer.add_param_group({"params": weights(VECTOR)})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("fault", ["sparse gradient", "share their memory", "must be torch.float32"])
def test_a_refused_step_writes_nothing(fault):
    good, bad = params = weights(VECTOR, VECTOR)
    optimizer = lowbit.AdamW([("good", good), ("bad", bad)])
    train(optimizer, 1)
    if fault == "sparse gradient":
        bad.grad = bad.grad.to_sparse()
    elif fault == "share their memory":
        bad.data = torch.ones(1).expand(VECTOR)
    else:
        optimizer.state[bad]["exp_avg"] = torch.zeros(3)
    before = flat(params)
    with pytest.raises(ValueError, match=f"'bad'.*{fault}"):
        optimizer.step()
    assert_same(flat(params), before)
    assert optimizer.state[good]["step"] == 1


def test_another_back_end_can_be_forced():
    expected = train(lowbit.AdamW(weights(VECTOR)), 3)
    torch.testing.assert_close(train(lowbit.AdamW(weights(VECTOR), implementation="xla"), 3), expected)


def test_offloaded_state_is_on_the_host_and_steps_alike(device):
    params = weights(MATRIX, device=device)
    offloaded, plain = lowbit.AdamW(params, offload=True), lowbit.AdamW(weights(MATRIX, device=device))
    assert_same(train(offloaded, 3), train(plain, 3))
    offloaded.load_state_dict(plain.state_dict())
    assert all(x.is_cpu for x in offloaded.state[params[0]].values())
    assert_same(train(offloaded, 3), train(plain, 3))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_weights_on_several_devices():
    devices = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    ours, theirs = ([weights(MATRIX, device=device)[0] for device in devices] for _ in range(2))
    start = flat(ours)
    assert error(train(lowbit.AdamW(ours), 10), train(torch.optim.AdamW(theirs), 10), start) < 0.03


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_step_waits_for_torchs_stream():
    expected = train(lowbit.AdamW(weights(MATRIX, device="cuda")), 3)
    (param,) = weights(MATRIX, device="cuda")
    optimizer, busy = lowbit.AdamW([param]), torch.ones(4096, 4096, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(3):
            give_gradients([param], step)
            gradient, param.grad = param.grad, torch.zeros_like(param)
            for _ in range(20):
                busy @ busy
            param.grad.copy_(gradient)
            optimizer.step()
        assert_same(flat([param]), expected)


CHANGES = {
    "a gradient is transposed": lambda param, state: setattr(param, "grad", param.grad.T.contiguous().T),
    "the weights move": lambda param, state: setattr(param, "data", param.data.clone()),
    "the state moves": lambda param, state: [setattr(x, "data", x.data.clone()) for x in state.values()],
    "the state is replaced": lambda param, state: state.update({key: x.clone() for key, x in state.items()}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_repeated_step_notices_what_has_changed(change):
    expected = train(lowbit.AdamW(weights(VECTOR, MATRIX)), 5)
    params = weights(VECTOR, MATRIX)
    optimizer = lowbit.AdamW(params)
    train(optimizer, 3)
    old = [x.data for x in (params[1], *optimizer.state[params[1]].values())]  # so that none's address is used again
    give_gradients(params, 3)
    CHANGES[change](params[1], optimizer.state[params[1]])
    optimizer.step()
    assert_same(train(optimizer, 1, 4), expected)
    del old


@pytest.mark.parametrize("page", ["torch.md", "torch-backward.md"])
def test_a_pages_examples_run(page):
    text = (pathlib.Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), scope)
    assert all(state["step"] > 0 for state in scope["optimizer"].state.values()) and scope["optimizer"].state
