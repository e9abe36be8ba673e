"""Accumulation and clipping while each gradient is freed during the backward pass."""

import pytest
import torch

import lowbit_optax.torch as lowbit
from lowbit_optax.torch.launch import _jobs
from tests.torch.helpers import MATRIX, VECTOR, assert_same, copies, error, flat, give_gradients, reloaded, weights


def backward(params, step):
    """A backward pass that gives the helpers' gradients."""
    slopes = [torch.nn.Parameter(torch.empty_like(x)) for x in params]
    give_gradients(slopes, step)
    sum((x * slope.grad).sum() for x, slope in zip(params, slopes)).backward()


def run(optimizer, steps, passes, max_norm=None, start=0):
    params = optimizer.param_groups[0]["params"]
    for step in range(start, start + steps):
        for number in range(passes):
            backward(params, step * passes + number)
        if max_norm:
            norm = torch.nn.utils.clip_grad_norm_(params, max_norm)
        optimizer.step()
        optimizer.zero_grad()
    return (flat(params), norm) if max_norm else flat(params)


@pytest.mark.parametrize(("bits", "passes", "bound"), [(16, 4, 2e-4), (16, 64, 1e-3), (8, 4, 0.02), (8, 64, 0.06)])
def test_sums_are_torchs_and_clipped_as_torch_clips(bits, passes, bound, device):
    start = flat(weights(MATRIX, VECTOR))
    expected, norm = run(torch.optim.SGD(weights(MATRIX, VECTOR), 1.0), 1, passes, max_norm=30.0)
    optimizer = lowbit.SGD(weights(MATRIX, VECTOR, device=device), 1.0)
    with optimizer.step_in_backward(max_grad_norm=30.0, bits=bits):
        assert error(run(optimizer, 1, passes), expected, start) < bound
    assert optimizer.grad_norm.item() == pytest.approx(norm.item(), rel=bound)
    assert norm > 100


def test_an_accumulator_through_tritons_launcher(triton_route, take_route):
    expected, _ = run(torch.optim.SGD(weights(MATRIX), 1.0), 1, 2, max_norm=30.0)
    optimizer = lowbit.SGD(weights(MATRIX, device=take_route(triton_route)), 1.0)
    with optimizer.step_in_backward(max_grad_norm=30.0), pytest.MonkeyPatch.context() as patch:
        patch.setattr(_jobs, "open_for", lambda _: pytest.fail("It needed XLA."))
        assert error(run(optimizer, 1, 2), expected, flat(weights(MATRIX))) < 2e-4


def test_gradients_are_freed_and_nothing_moves_before_the_step():
    params = weights(MATRIX, VECTOR)
    optimizer, start = lowbit.AdamW(params), flat(params)
    with optimizer.step_in_backward(max_grad_norm=1e9):
        backward(params, 7)
        assert [x.grad for x in params] == [None, None]
        optimizer.zero_grad()
        optimizer.step()
        assert_same(flat(params), start)
        actual = run(optimizer, 3, 2)
        backward(params, 0)
    assert error(actual, run(lowbit.AdamW(weights(MATRIX, VECTOR)), 3, 2), start) < 0.01
    left = flat(x.grad for x in params)  # What had not been stepped is given back.
    give_gradients(params, 0)
    assert error(left, flat(x.grad for x in params)) < 2e-4


def test_a_resumed_run_rounds_its_sums_alike():
    first = lowbit.AdamW(weights(MATRIX, dtype=torch.bfloat16))
    first.step_in_backward(accumulate=True, bits=8)
    run(first, 2, 2)
    second = lowbit.AdamW(copies(first))
    second.step_in_backward(accumulate=True, bits=8)
    second.load_state_dict(reloaded(first.state_dict()))
    assert_same(run(second, 2, 2, start=2), run(first, 2, 2, start=2))


def test_a_gradient_that_is_not_finite_does_not_pass_for_zero():
    (param,) = weights(MATRIX)
    optimizer = lowbit.SGD([param], 1.0)
    with optimizer.step_in_backward(accumulate=True):
        (param[0, 0] * torch.inf).backward()
        backward([param], 0)
        optimizer.step()
    assert not optimizer.grad_norm.isfinite()
    assert param.isfinite().logical_not().nonzero().tolist() == [[0, 0]]


def test_sparse_gradients_are_summed_and_clipped():
    def change(kind, in_backward):
        torch.manual_seed(0)
        table = torch.nn.Embedding(*MATRIX, sparse=in_backward)
        start, optimizer = flat([table.weight]), kind(table.parameters(), 1.0)
        if in_backward:
            optimizer.step_in_backward(max_grad_norm=1.0)
        for rows in ([1, 2, 2], [2, 5]):
            table(torch.tensor(rows)).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(table.parameters(), 1.0)
        optimizer.step()
        return flat([table.weight]) - start

    assert error(change(lowbit.SGD, True), change(torch.optim.SGD, False)) < 1e-4


@pytest.mark.parametrize("arguments", [{"bits": 8}, {"bits": 4, "accumulate": True}, {"max_grad_norm": 0}])
def test_bad_arguments_leave_no_hook(arguments):
    params = weights(VECTOR)
    with pytest.raises(ValueError, match=next(iter(arguments))):
        lowbit.AdamW(params).step_in_backward(**arguments)
    backward(params, 0)
    assert params[0].grad is not None
