"""`optimizer.state`, as the tools around torch's optimizers read and write it."""

import copy

import pytest
import torch

import lowbit_optax.torch as lowbit
from lowbit_optax.torch.state import _values
from tests.torch.helpers import MATRIX, VECTOR, assert_same, copies, error, next_update, reloaded, train, weights

MOMENTS = ("exp_avg", "exp_avg_sq")


def trained(kind=lowbit.AdamW, steps=10, shape=MATRIX, **options):
    optimizer = kind(weights(shape), **options)
    train(optimizer, steps)
    (state,) = optimizer.state.values()
    return optimizer, state


def stored_bytes(state):
    return sum(x.nbytes for x in state.values())


@pytest.mark.parametrize(("bits", "bound"), [(8, 0.03), (4, 0.3), ("rank1", 0.5), ({"mu": 8, "nu": 32}, 0.03)])
def test_reading_gives_torchs_moments_and_changes_nothing(bits, bound):
    (ours, state), (untouched, _), (_, expected) = trained(bits=bits), trained(bits=bits), trained(torch.optim.AdamW)
    size = stored_bytes(state)
    assert state.keys() >= expected.keys()
    for name in MOMENTS:
        assert (state[name].dtype, state[name].shape) == (torch.float32, MATRIX)
        assert error(state[name], expected[name]) < bound
        assert_same(torch.tensor(state[name][3].tolist()), reloaded(state[name])[3])
    held = state["exp_avg"]
    assert stored_bytes(state) == size == stored_bytes(ours.state_dict()["state"][0])
    assert_same(train(ours, 2, 10), train(untouched, 2, 10))
    assert_same(held, next(iter(untouched.state.values()))["exp_avg"])


def _prune_by_shape(state, keep):
    for value in state.values():
        if value.shape == keep.shape:
            value.mul_(keep)


def _in_inference_mode(state, keep):
    with torch.inference_mode():
        state["exp_avg"].reshape(-1).to(torch.float32).mul_(keep.flatten())


WRITES = {
    "by key": lambda state, keep: [state[name].mul_(keep) for name in MOMENTS],
    "by shape": _prune_by_shape,
    "assigned": lambda state, keep: state.update(exp_avg=torch.zeros(MATRIX)),
    "the second moment alone": lambda state, keep: state["exp_avg_sq"].zero_(),
    "through views": lambda state, keep: state["exp_avg"].T.split(100)[0][:, 3:].zero_(),
    "by index": lambda state, keep: state["exp_avg"].__setitem__(~keep, 0.0),
    "through data": lambda state, keep: state["exp_avg"].data.neg_(),
    "new data": lambda state, keep: setattr(state["exp_avg"], "data", keep.float()),
    "as an output": lambda state, keep: torch.mul(state["exp_avg_sq"], 9, out=state["exp_avg_sq"]),
    "by foreach": lambda state, keep: torch._foreach_mul_([state[name] for name in MOMENTS], 0.1),
    "in inference mode": _in_inference_mode,
    "the count": lambda state, keep: state.update(step=torch.tensor(1.0)),
    "cleared": lambda state, keep: state.clear(),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_takes_effect(write):
    keep, updates = torch.rand(MATRIX) < 0.1, []
    for kind in (torch.optim.AdamW, lowbit.AdamW):
        optimizer, state = trained(kind)
        WRITES[write](state, keep)
        updates.append([next_update(optimizer, step) for step in (10, 11)])
    unwritten = next_update(trained(torch.optim.AdamW)[0], 10)
    assert max(map(error, updates[1], updates[0])) < 0.03 < error(unwritten, updates[0][0]) / 5
    train(optimizer, 10, 12)
    assert stored_bytes(state) < 2.2 * keep.numel()


def test_moments_can_be_copied_in_one_at_a_time_and_saved():
    """The first is stored over the second, which is still zero when the first is written."""
    theirs, expected = trained(torch.optim.AdamW)
    ours, resumed = lowbit.AdamW(copies(theirs)), lowbit.AdamW(copies(theirs))
    (param,) = ours.param_groups[0]["params"]
    param.grad = torch.zeros_like(param)
    ours.step()
    for name in (*MOMENTS, "step"):
        ours.state[param][name].copy_(expected[name])
    resumed.load_state_dict(reloaded(ours.state_dict()))
    update = next_update(theirs, 10)
    assert error(next_update(ours, 10), update) < 1e-3
    assert error(next_update(resumed, 10), update) < 0.03


def test_a_parameter_can_grow_with_its_state():
    def run(kind):
        optimizer, _ = trained(kind)
        (old,) = optimizer.param_groups[0]["params"]
        state = optimizer.state.pop(old)
        state.update({name: torch.cat([state[name], torch.zeros(8, MATRIX[1])]) for name in MOMENTS})
        new = optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(torch.zeros(40, MATRIX[1]))
        optimizer.state[new] = state
        return train(optimizer, 2, 10)

    assert error(run(lowbit.AdamW), run(torch.optim.AdamW)) < 0.03


@pytest.mark.parametrize("shape", [(33, 131), (150, 36), (4501,)])
def test_pieces_hold_what_the_whole_does(shape, monkeypatch):
    ours, state = trained(shape=shape, bits=4, steps=3)
    whole = {name: state[name] + 0 for name in MOMENTS}
    theirs = torch.optim.AdamW(copies(ours))
    theirs.load_state_dict(ours.state_dict(dequantize=True))
    monkeypatch.setattr(_values, "_LEAST_PIECE", 2500)
    assert len(_values.pieces(shape, 128)) == 2
    assert_same({name: state[name] + 0 for name in MOMENTS}, whole)
    state["exp_avg"].mul_(1)
    assert error(next_update(ours, 3), next_update(theirs, 3)) < 1e-3
    (expected,) = theirs.state.values()
    assert error(state["exp_avg"], expected["exp_avg"]) < 0.2


def test_other_keys_are_kept_and_saved():
    ours, state = trained()
    extras = {"slow": torch.ones(MATRIX, dtype=torch.bfloat16), "visits": 3, "nested": {"x": [torch.arange(3)]}}
    state.update(extras)
    ours.state["a key that is no parameter"] = {"k": 1}
    expected = train(trained()[0], 2, 10)
    assert_same(train(ours, 2, 10), expected)
    for source in (ours.state_dict(), ours.state_dict(dequantize=True)):
        resumed = lowbit.AdamW(copies(ours))
        resumed.load_state_dict(reloaded(source))
        kept = copy.deepcopy(resumed)
        assert_same({key: kept.state[kept.param_groups[0]["params"][0]][key] for key in extras}, extras)
        assert kept.state["a key that is no parameter"] == {"k": 1}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("AdamW", {}), ("SGD", {"momentum": 0.9}), ("RMSprop", {"eps": 0.1}), ("Adagrad", {}), ("Muon", {})],
)
def test_a_dequantized_state_dict_goes_back_to_torch(name, arguments):
    ours = getattr(lowbit, name)(weights(MATRIX), 0.01, **arguments)
    train(ours, 5)
    theirs = getattr(torch.optim, name)(copies(ours))
    theirs.load_state_dict(saved := reloaded(ours.state_dict(dequantize=True)))
    assert error(next_update(theirs, 5), next_update(ours, 5)) < (0.02 if name == "Muon" else 1e-3)
    fresh = getattr(torch.optim, name)(copies(ours), **arguments)
    train(fresh, 1)
    assert saved["state"][0].keys() == fresh.state_dict()["state"][0].keys()


def test_rmsprop_in_32_bits_loads_into_torch_as_it_is():
    ours, _ = trained(lowbit.RMSprop, shape=VECTOR, bits=32)
    theirs = torch.optim.RMSprop(copies(ours))
    theirs.load_state_dict(reloaded(ours.state_dict()))
    assert error(next_update(theirs, 10), next_update(ours, 10)) < 1e-3


def test_an_int_step_and_names_are_loaded():
    first = lowbit.AdamW([("w", *weights(MATRIX))])
    train(first, 3)
    saved, second = reloaded(first.state_dict()), lowbit.AdamW(copies(first))
    saved["state"][0]["step"] = 3
    second.load_state_dict(saved)
    assert second.param_groups[0]["param_names"] == ["w"]
    assert_same(train(second, 2, 3), train(first, 2, 3))


@pytest.mark.parametrize(("name", "arguments"), [("AdamW", {"betas": (0.0, 0.99)}), ("RMSprop", {}), ("SGD", {})])
def test_schedulefrees_wrapper_reaches_torchs_loss(name, arguments):
    schedulefree = pytest.importorskip("schedulefree")

    def loss(home):
        (param,) = weights(MATRIX)
        base, param.grad = getattr(home, name)([param], 0.03, **arguments), torch.zeros(MATRIX)
        base.step()  # torch's own classes need their state before the wrapper adds to it.
        optimizer = schedulefree.ScheduleFreeWrapper(base)
        optimizer.train()
        for _ in range(50):
            param.grad = 2 * param.detach()
            optimizer.step()
        optimizer.eval()
        return param.square().mean().item()

    assert loss(lowbit) == pytest.approx(expected := loss(torch.optim), rel=0.05)
    assert expected < 0.5


@pytest.mark.parametrize("bits", [8, 4])
def test_relora_restarts_reach_torchs_loss(bits):
    """Every 20 steps each moment is pruned by a mask of its own, and the rate warms up again."""

    def loss(kind, restarts=True, **options):
        torch.manual_seed(0)
        (param,) = weights(MATRIX)
        optimizer = kind([param], **options)
        for step in range(80):
            for key, value in optimizer.state[param].items():
                if restarts and step % 20 == 0 and key in MOMENTS:
                    value.mul_(torch.rand(MATRIX) < 0.1)
            optimizer.param_groups[0]["lr"] = 0.01 * min(step % 20 / 5, 1)
            param.grad = param.detach() + 0.3 * torch.randn(MATRIX)
            optimizer.step()
        return param.square().mean().item()

    assert loss(lowbit.AdamW, bits=bits) == pytest.approx(expected := loss(torch.optim.AdamW), rel=0.05)
    assert loss(torch.optim.AdamW, restarts=False) > 1.3 * expected
