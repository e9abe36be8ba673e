"""Checkpoints of bitsandbytes and torchao, made by them, and of the peers that need CUDA, made to their formats."""

import sys
import types

import jax
import numpy as np
import optax
import pytest
import torch

import lowbit_optax.torch as lowbit
from tests.torch.helpers import MATRIX, VECTOR, as_file, copies, error, flat, next_update, reloaded, train, weights


def peer(package, name, *shapes, **arguments):
    optimizer = getattr(pytest.importorskip(f"{package}.optim"), name)(weights(*shapes), lr=0.01, **arguments)
    train(optimizer, 30)
    return optimizer


@pytest.fixture(autouse=True)
def torchao_without_its_compiler():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize(
    ("package", "name", "arguments", "kind", "bits"),
    [
        ("bitsandbytes", "AdamW8bit", {}, lowbit.AdamW, 8),
        ("bitsandbytes", "Adam8bit", {"weight_decay": 0.5}, lowbit.Adam, 4),
        ("bitsandbytes", "AdamW32bit", {"betas": (0.8, 0.9)}, lowbit.AdamW, 8),
        ("bitsandbytes", "AdEMAMix8bit", {}, lowbit.AdEMAMix, 8),
        ("bitsandbytes", "Lion8bit", {}, lowbit.Lion, 8),
        ("bitsandbytes", "SGD8bit", {"momentum": 0.9}, lowbit.SGD, 8),
        ("bitsandbytes", "RMSprop8bit", {"alpha": 0.95}, lowbit.RMSprop, 8),
        ("bitsandbytes", "Adagrad8bit", {}, lowbit.Adagrad, 8),
        ("torchao", "AdamW8bit", {}, lowbit.AdamW, 8),
        ("torchao", "AdamW4bit", {}, lowbit.AdamW, 4),
        ("torchao", "AdamWFp8", {}, lowbit.AdamW, 8),
    ],
)
def test_the_next_update_is_the_peers(package, name, arguments, kind, bits):
    theirs = peer(package, name, MATRIX, **arguments)
    ours = kind(copies(theirs), bits=bits)
    ours.load_state_dict(lowbit.load(as_file(theirs.state_dict())))
    reloaded(ours.state_dict())
    errors = [error(next_update(ours, step), next_update(theirs, step)) for step in (30, 31)]
    assert errors[0] < 0.03
    assert errors[1] < 0.2  # From here on each rounds in its own way, but the moments are still there.
    assert sum(x.nbytes for x in next(iter(ours.state.values())).values()) <= ours.summary().bytes + 12


@pytest.mark.parametrize(("package", "name"), [("bitsandbytes", "AdamW8bit"), ("torchao", "AdamW4bit")])
def test_a_live_peer_with_small_tensors_loads_and_carries_into_jax(package, name):
    theirs = peer(package, name, MATRIX, VECTOR)
    ours, tx = lowbit.AdamW(copies(theirs)), optax.adamw(0.01, weight_decay=0.01)
    ours.load_state_dict(theirs.state_dict())
    named = dict(zip("ab", copies(theirs)))
    state = lowbit.state_to_jax(theirs.state_dict(), named, tx)
    expected = next_update(theirs, 30)
    assert error(next_update(ours, 30), expected) < 1e-3
    gradients = {name: x.grad.numpy() for name, x in zip("ab", theirs.param_groups[0]["params"])}
    updates, _ = jax.jit(tx.update)(gradients, state, {name: x.detach().numpy() for name, x in named.items()})
    assert error(flat(torch.tensor(np.array(x)) for x in updates.values()), expected) < 1e-3


def test_loading_needs_none_of_torchaos_classes():
    theirs = peer("torchao", "AdamW4bit", MATRIX)
    registered = torch.serialization.get_safe_globals()  # Importing torchao put its classes there.
    torch.serialization.clear_safe_globals()
    try:
        saved = lowbit.load(as_file(theirs.state_dict()))
    finally:
        torch.serialization.add_safe_globals(registered)
    assert "torchao" not in type(saved["state"][0]["exp_avg"]).__module__
    ours = lowbit.AdamW(copies(theirs), bits=4)
    ours.load_state_dict(saved)
    assert error(next_update(ours, 30), next_update(theirs, 30)) < 1e-3


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("absmax1", lambda x: x[1:], "16 scales for 4352 values"),
        ("absmax2", lambda x: x * torch.nan, "not finite"),
        ("absmax2", lambda x: -x, "negative"),
        ("qmap1", lambda x: x[:16], "table of state1"),
        ("qmap2", lambda x: None, "'qmap2' is missing"),
        ("state1", lambda x: x.T, r"shape \(136, 32\)"),
        ("state2", lambda x: None, "AdamW keeps"),
    ],
)
def test_a_damaged_peer_is_refused_by_name(key, damage, message):
    saved = reloaded(peer("bitsandbytes", "AdamW8bit", MATRIX).state_dict())
    state = saved["state"][0]["__bnb_optimizer_quant_state__"]
    state[key] = damage(state[key])
    ours = lowbit.AdamW([("w", *weights(MATRIX))])
    with pytest.raises(ValueError, match=f"'w' does not fit.*{message}"):
        ours.load_state_dict(saved)
    assert not ours.state
    assert ours.param_groups[0]["lr"] == 1e-3


def test_stable_embedding_is_bitsandbytes():
    theirs, ours = pytest.importorskip("bitsandbytes.nn").StableEmbedding(*MATRIX), lowbit.StableEmbedding(*MATRIX)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(torch.arange(5)), theirs(torch.arange(5)))


# Each writer below rounds float32 moments as a peer's source says, and the reader has to find them again.


def blocks(x, size):
    rows = torch.nn.functional.pad(x.flatten(), (0, -x.numel() % size)).reshape(-1, size)
    scales = rows.abs().amax(1, keepdim=True)
    return (rows / scales).flatten()[: x.numel()].reshape(x.shape), scales


def lpmm_moment(name, x, scaling):
    steps = torch.tensor([0.0055, 0.0325, 0.0775, 0.2125, 0.4375, 0.6625, 0.8875])
    table = torch.cat([-steps.flip(0), torch.zeros(1), steps, torch.ones(1)])
    table = table if name == "exp_avg" else torch.arange(1, 17) / 16
    if scaling == "rank1":
        maxima = [x.amax(1, keepdim=True), x.amax(0, keepdim=True)]
        shares, overhead = x / torch.minimum(*maxima), {"max_dims": maxima, "max1": None, "dim": 2}
    else:
        shares, scales = blocks(x, 128)
        overhead = {"max1": scales, "dtype": x.dtype, "scaled_shape": torch.Size([len(scales), 128])}
        overhead = {"max1": scales.flatten()} if scaling == "fused" else overhead
    codes = (shares.reshape(-1, 1) - table).abs().argmin(1).to(torch.uint8)
    codes = codes if scaling == "fused" else torch.nn.functional.pad(codes, (0, -len(codes) % 2048 + 2))
    packed = (codes[::2] | codes[1::2] << 4).view(torch.int8)
    return {name: packed, f"{name}_qstate": {"enable": True, "overhead": overhead, "qmap": table}}


def lpmm(first, second, scaling):
    state = lpmm_moment("exp_avg", first, "fused" if scaling == "fused" else "group")
    if scaling == "factored":
        return state | {"exp_avg_sq_row": second.mean(1), "exp_avg_sq_col": second.mean(0)}
    return state | lpmm_moment("exp_avg_sq", second, scaling)


def flashoptim(first, second):
    (shares, scales), (roots, root_scales) = blocks(first, 32), blocks(second.sqrt(), 32)
    return {
        "exp_avg::quantized": (127 * 2 * shares / (1 + shares.abs())).round().to(torch.int8),
        "exp_avg::scales": scales.flatten().half(),
        "exp_avg_sq::quantized": (255 * roots).round().to(torch.uint8),
        "exp_avg_sq::scales": root_scales.flatten().half(),
    }


WRITERS = {
    **{f"lpmm {x}": (lambda m, v, x=x: lpmm(m, v, x), 0.2) for x in ("group", "fused", "rank1", "factored")},
    "FlashOptim compressed": (flashoptim, 0.02),
    "FlashOptim and torchdistx": (lambda m, v: {"exp_avg": m.bfloat16(), "exp_avg_sq": v.bfloat16()}, 0.005),
}


def state_dict(state):
    return {"state": {0: state | {"step": torch.tensor(7.0)}}, "param_groups": [{"params": [0], "lr": 0.0}]}


@pytest.mark.parametrize("name", WRITERS)
def test_formats_known_from_their_sources(name, monkeypatch):
    write, tolerance = WRITERS[name]
    first, second = torch.randn(MATRIX), torch.outer(torch.rand(MATRIX[0]), torch.rand(MATRIX[1])) + 0.01
    module = types.ModuleType("yacs.config")
    module.CfgNode = type("CfgNode", (dict,), {"__module__": "yacs.config"})
    config = module.CfgNode(QUANT=module.CfgNode(BITS=4))
    config.frozen = False
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "yacs", types.ModuleType("yacs"))
        patch.setitem(sys.modules, "yacs.config", module)
        file = as_file(state_dict(write(first, second)) | ({"qconfig": config} if "lpmm" in name else {}))
    (param,) = weights(MATRIX)
    ours = lowbit.AdamW([param], bits=32)
    ours.load_state_dict(lowbit.load(file))
    assert error(ours.state[param]["exp_avg"], first) < tolerance
    assert error(ours.state[param]["exp_avg_sq"], second) < tolerance
    assert ours.state[param]["step"] == 7


@pytest.mark.parametrize("mode", ["kahan", "residual8"])
@pytest.mark.parametrize("source", ["compensation", "24-bit", "32-bit"])
def test_what_rounding_took_from_the_weights_is_kept(source, mode):
    param = torch.nn.Parameter(torch.full(MATRIX, 1.5, dtype=torch.bfloat16))
    half_ulp, share = 2.0**-8, torch.rand(MATRIX) * 2 - 1
    residuals = {
        "compensation": {"compensation": (share * half_ulp).bfloat16()},
        "24-bit": {"error_bits": (share * 127).round().bfloat16()},
        "32-bit": {"error_bits": (share * 32767).round().short().view(torch.bfloat16)},
    }
    ours = lowbit.AdamW([param], weight_rounding=mode)
    ours.load_state_dict(state_dict(dict.fromkeys(["exp_avg", "exp_avg_sq"], torch.ones(MATRIX)) | residuals[source]))
    (kept,) = (x for key, x in ours.state[param].items() if key.startswith("residual"))
    assert error(kept.float() / (half_ulp if mode == "kahan" else 127), share) < 0.01
