"""Checkpoints of bitsandbytes and torchao, made here, and of lpmm and FlashOptim, made by record_peers.py."""

import copy
import sys
import warnings

import jax
import numpy as np
import optax
import pytest
import torch

import lowbit_optax.torch as lowbit
from benchmarks import torch_memory
from lowbit_optax.torch.state import _values
from tests.torch.helpers import MATRIX, VECTOR, as_file, copies, error, flat, next_update, reloaded, train, weights
from tests.torch.record_peers import FILE, LPMM, RATE, STEPS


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
        ("bitsandbytes", "SGD8bit", {"momentum": 0.9, "dampening": 0.5}, lowbit.SGD, 8),
        ("bitsandbytes", "RMSprop8bit", {"alpha": 0.95, "momentum": 0.5}, lowbit.RMSprop, 8),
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


@pytest.mark.parametrize(
    ("package", "name", "theirs", "kind", "ours"),
    [
        ("bitsandbytes", "AdamW8bit", {}, lowbit.AdamW, {}),
        ("bitsandbytes", "Adam8bit", {"weight_decay": 0.5}, lowbit.Adam, {"decoupled_weight_decay": True}),
        ("bitsandbytes", "AdEMAMix8bit", {}, lowbit.AdEMAMix, {}),
        ("bitsandbytes", "Lion8bit", {"weight_decay": 0.5}, lowbit.Lion, {}),
        ("bitsandbytes", "SGD8bit", {"momentum": 0.9, "weight_decay": 0.5}, lowbit.SGD, {}),
        ("bitsandbytes", "RMSprop8bit", {"weight_decay": 0.5}, lowbit.RMSprop, {}),
        ("bitsandbytes", "Adagrad8bit", {"weight_decay": 0.5}, lowbit.Adagrad, {}),
        ("torchao", "AdamW8bit", {}, lowbit.AdamW, {}),
        ("torchao", "Adam8bit", {"weight_decay": 0.5}, lowbit.Adam, {}),
    ],
)
def test_a_row_of_the_migration_tables_takes_the_peers_steps(package, name, theirs, kind, ours):
    """Neither quantizes so small a weight, which leaves only the rules to differ."""
    expected = flat(copies(peer(package, name, VECTOR, **theirs)))
    assert error(train(kind(weights(VECTOR), 0.01, **theirs, **ours), 30), expected, flat(weights(VECTOR))) < 1e-3


@pytest.mark.parametrize(
    ("name", "kind"), [("LAMB8bit", lowbit.LAMB), ("LARS8bit", lowbit.LARS), ("LARS8bit", lowbit.SGD)]
)
def test_bitsandbytes_lamb_and_lars_are_refused(name, kind):
    theirs = peer("bitsandbytes", name, MATRIX, **{"momentum": 0.9} if name == "LARS8bit" else {})
    with pytest.raises(ValueError, match=r"other steps|another rule"):
        kind(copies(theirs)).load_state_dict(theirs.state_dict())


@pytest.fixture(scope="module")
def recorded():
    return lowbit.load(FILE)


def recorded_error(case, kind, dtype=torch.float32, loading=None, **options):
    """That of our next update from the peer's state dict. Where there is a residual, it counts as the weight's."""

    def master():
        return param.float() + sum(x for key, x in optimizer.state[param].items() if key.startswith("residual")).float()

    (param,) = weights(MATRIX, dtype=dtype)
    optimizer = kind([param], **options)
    optimizer.load_state_dict(case["saved"], **loading or {})
    before = master() if options else flat([param])
    after = train(optimizer, 1, STEPS)
    return error(((master() if options else after) - before).flatten() / RATE, case["update"].float().flatten())


@pytest.mark.parametrize("name", [name for name in LPMM if name != "factored"])
def test_the_next_update_is_lpmms(name, recorded):
    assert recorded_error(recorded[f"lpmm {name}"], getattr(lowbit, LPMM[name][0])) < 1e-3


def test_lpmms_fused_kernel_keeps_only_the_scales(recorded):
    """It needs a GPU. By its source it packs as the unfused one does, with no padding and a flat list of scales."""
    case = copy.deepcopy(recorded["lpmm group"])
    (state,) = case["saved"]["state"].values()
    for name in ("exp_avg", "exp_avg_sq"):
        state[name] = state[name][: MATRIX[0] * MATRIX[1] // 2]
        state[f"{name}_qstate"]["overhead"] = {"max1": state[f"{name}_qstate"]["overhead"]["max1"].flatten()}
    assert recorded_error(case, lowbit.AdamW) < 1e-3


def test_lpmms_factored_state_is_taken_only_on_request(recorded):
    with pytest.raises(ValueError, match="other steps: lpmm factors"):
        recorded_error(recorded["lpmm factored"], lowbit.AdamW)
    assert recorded_error(recorded["lpmm factored"], lowbit.AdamW, loading={"convert": True}) < 0.3


@pytest.mark.parametrize(
    ("name", "kind", "told"),
    [
        ("AdamW", lowbit.AdamW, {"decouple_lr": False}),
        ("decouple_lr", lowbit.AdamW, {"decouple_lr": True}),
        ("Adam", lowbit.Adam, {}),
        ("Lion", lowbit.Lion, {}),
        ("SGD", lowbit.SGD, {"nesterov": True, "sgdw": False}),
    ],
)
def test_the_next_update_is_flashoptims_and_what_it_omits_is_asked_for(name, kind, told, recorded):
    assert recorded_error(recorded[f"FlashOptim {name}"], kind, loading={"flashoptim": told}) < 1e-3
    for omitted in told:
        with warnings.catch_warnings(action="error"), pytest.raises((ValueError, UserWarning), match=omitted):
            rest = {key: x for key, x in told.items() if key != omitted}
            recorded_error(recorded[f"FlashOptim {name}"], kind, loading={"flashoptim": rest})


def test_flashsgdw_is_refused(recorded):
    with pytest.raises(ValueError, match="other steps"):
        recorded_error(recorded["FlashOptim SGD"], lowbit.SGD, loading={"flashoptim": {"sgdw": True, "nesterov": True}})


@pytest.mark.parametrize("name", ["AdamW in bfloat16", "AdamW with 32-bit weights"])
def test_flashoptims_scales_and_error_bits_beside_bfloat16_weights(name, recorded):
    case = recorded[f"FlashOptim {name}"]
    assert recorded_error(case, lowbit.AdamW, torch.bfloat16, weight_rounding="kahan") < 0.01
    (param,) = weights(MATRIX, dtype=torch.bfloat16)
    ours = lowbit.AdamW([param], weight_rounding="kahan")
    ours.load_state_dict(case["saved"])
    (kept,) = (x for key, x in ours.state[param].items() if key.startswith("residual"))
    assert error(kept.float(), case["residual"].float()) < 0.01


def test_a_peers_codes_are_read_and_stepped_in_pieces(recorded, monkeypatch):
    monkeypatch.setattr(_values, "_LEAST_PIECE", 2200)
    for name in ("lpmm group", "lpmm rank1-group", "lpmm dim01", "lpmm 2 bits"):
        assert recorded_error(recorded[name], lowbit.AdamW) < 1e-3


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(("source", "most"), [("torch", 12), ("bitsandbytes", 8), ("lowbit", 4.5)])
def test_loading_needs_little_more_memory_than_the_file(source, most, tmp_path):
    pytest.importorskip("bitsandbytes")
    assert 2 < torch_memory.load_peak(source, tmp_path / "optimizer.pt") < most


def state_dict(state):
    return {"state": {0: state | {"step": torch.tensor(7.0)}}, "param_groups": [{"params": [0], "lr": 0.0}]}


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
