"""Every kind of parameter and gradient that torch.optim takes, and the rules that name them."""

import copy

import optax
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import lowbit_optax
import lowbit_optax.torch as lowbit
from tests.torch.helpers import MATRIX, VECTOR, assert_same, copies, error, flat, reloaded, train, weights


def exact_names(optimizer):
    return {row.path for row in optimizer.summary().rows if row.format == "float32"}


def descend(optimizer, steps):
    params = optimizer.param_groups[0]["params"]
    for _ in range(steps):
        optimizer.zero_grad()
        sum((x - 1).abs().pow(3).sum() for x in params).backward()
        optimizer.step()
    return [x.detach() for x in params]


@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.complex64, 1e-5), (torch.float64, 1e-13), (torch.complex128, 1e-13)]
)
def test_complex_and_float64_weights_step_as_in_torch(dtype, bound):
    start = torch.randn(MATRIX, dtype=dtype)
    ours, theirs = (kind([torch.nn.Parameter(start.clone())], 0.02) for kind in (lowbit.AdamW, torch.optim.AdamW))
    torch.testing.assert_close(descend(ours, 5), descend(theirs, 5), rtol=bound, atol=bound)
    assert "not quantized" in ours.summary().rows[0].reason
    (state,), (expected,) = ours.state.values(), theirs.state.values()
    torch.testing.assert_close(state["exp_avg"], expected["exp_avg"], rtol=10 * bound, atol=10 * bound)
    for saved in (ours.state_dict(), theirs.state_dict()):
        resumed, reference = lowbit.AdamW(copies(ours)), copy.deepcopy(theirs)
        resumed.load_state_dict(reloaded(saved))
        torch.testing.assert_close(descend(resumed, 2), descend(reference, 2), rtol=bound, atol=bound)


def test_any_transformation_takes_them_beside_quantized_weights():
    def run(make):
        torch.manual_seed(0)
        kinds = [(MATRIX, torch.float32), (VECTOR, torch.float64), (VECTOR, torch.complex64)]
        return descend(make([torch.nn.Parameter(torch.randn(shape, dtype=dtype)) for shape, dtype in kinds]), 5)

    ours, theirs = (
        run(lambda x: lowbit.Optimizer(x, optax.sgd(0.01, 0.9))),
        run(lambda x: torch.optim.SGD(x, 0.01, 0.9)),
    )
    torch.manual_seed(0)
    assert error(ours[0], theirs[0], torch.randn(MATRIX)) < 0.03
    torch.testing.assert_close(ours[1:], theirs[1:])


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [("SGD", {}, {}), ("SGD", {"momentum": 0.9}, {}), ("Adagrad", {}, {}), ("Adagrad", {}, {"bits": 4})],
)
def test_sparse_gradients_step_as_in_torch(name, arguments, options):
    def run(home, **options):
        torch.manual_seed(0)
        table = torch.nn.EmbeddingBag(1501, 32, mode="sum", sparse=True)
        start, optimizer = (
            flat(table.parameters()),
            getattr(home, name)(table.parameters(), 0.1, **arguments, **options),
        )
        for _ in range(10):
            optimizer.zero_grad()
            table(
                torch.cat([torch.randint(50, (16, 3)), torch.randint(1490, 1501, (16, 1))], 1)
            ).square().mean().backward()
            with torch.sparse.check_sparse_tensor_invariants():
                optimizer.step()
        return (flat(table.parameters()) - start).view(1501, 32)

    actual, expected = run(lowbit, **options), run(torch.optim)
    for rows in (slice(50), slice(1500, None)):  # The last row is in a short block.
        assert error(actual[rows], expected[rows]) < (0.1 if options else 0.02)
    assert not actual[50:1490].any()


def test_a_lazy_module_is_quantized_by_the_size_that_it_takes():
    def run(kind, **options):
        torch.manual_seed(0)
        layer = torch.nn.LazyLinear(MATRIX[0], bias=False)
        optimizer = kind(layer.named_parameters(), **options)
        optimizer.load_state_dict(optimizer.state_dict())
        layer(torch.ones(MATRIX[1]))
        start = flat(layer.parameters())
        return train(optimizer, 3) - start, optimizer

    expected, _ = run(torch.optim.AdamW)
    actual, optimizer = run(lowbit.AdamW, bits=lambda tree: {k: 8 if x.size else 32 for k, x in tree.items()})
    assert error(actual, expected) < 0.03
    assert optimizer.summary().bits_per_weight < 18


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("make", [lowbit.AdamW, lambda params: lowbit.Optimizer(params, optax.adam(0.01))])
def test_empty_and_idle_parameters_resume_from_a_distributed_checkpoint(make, tmp_path):
    def start():
        model = torch.nn.ParameterList(weights(MATRIX, MATRIX, (0, 3)))
        return model, make(model.parameters())

    def step(model, optimizer, used):
        sum(x.square().sum() for x in list(model)[:used]).backward()
        optimizer.step()
        optimizer.zero_grad()

    (model, first), (resumed, second) = start(), start()
    step(model, first, 1)
    dcp.save(get_optimizer_state_dict(model, first), checkpoint_id=tmp_path)
    dcp.load(saved := get_optimizer_state_dict(resumed, second), checkpoint_id=tmp_path)
    set_optimizer_state_dict(resumed, second, saved)
    resumed.load_state_dict(model.state_dict())
    assert (resumed[1] in second.state) == (model[1] in first.state)
    step(model, first, 3)
    step(resumed, second, 3)
    assert_same(flat(resumed), flat(model))


def tied_model():
    layers = {name: torch.nn.Linear(*MATRIX[::-1], bias=False) for name in ("wte", "body", "frozen", "lm_head")}
    layers["lm_head"].weight = layers["wte"].weight
    layers["frozen"].requires_grad_(False)
    return torch.nn.ModuleDict(layers)


def test_rules_may_name_frozen_and_tied_weights_but_not_misspelt_ones():
    model = tied_model()
    trainable = [pair for pair in model.named_parameters() if pair[1].requires_grad]
    for options in (
        {"full_precision": ["lm_head.*", "frozen.*"]},
        {"full_precision": [model.lm_head, model.frozen, model.frozen.weight]},
        {"bits": lowbit_optax.by_path({"lm_head.*": 32, "frozen.*": 4})},
    ):
        assert exact_names(lowbit.AdamW(trainable, **options)) == {"wte.weight"}
    assert exact_names(lowbit.AdamW(model.parameters(), full_precision="body.*")) == {"#1"}
    for params in (trainable, model.parameters()):
        with pytest.raises(ValueError, match=r"'lm_haed\.\*' matches no parameter"):
            lowbit.AdamW(params, full_precision="lm_haed.*")
    with pytest.raises(ValueError, match="not among"):
        lowbit.AdamW(trainable, full_precision=tied_model().body)


def test_a_swapped_parameter_keeps_its_options():
    """accelerate puts placeholders in the groups, and then FSDP2's parameters."""
    params = weights(MATRIX, MATRIX)
    optimizer = lowbit.AdamW(zip("ab", params), full_precision=params[1])
    optimizer.param_groups[0]["params"] = [torch.empty(1), torch.empty(1)]
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["params"] = weights(MATRIX, MATRIX)
    train(optimizer, 1)
    assert exact_names(optimizer) == {"b"}


def flattened(optimizer):
    """As DeepSpeed's ZeRO leaves it."""
    for group in optimizer.param_groups:
        group["params"] = [torch.nn.Parameter(flat(group["params"]))]
    return optimizer


def test_deepspeed_may_flatten_each_group_and_step_one_at_a_time():
    def run(kind, **options):
        first, second = weights(MATRIX, VECTOR), weights(MATRIX, VECTOR)
        optimizer = flattened(kind([{"params": zip("ab", first)}, {"params": zip("cd", second)}], **options))
        groups = optimizer.param_groups
        for step in range(3):
            for group in groups:
                optimizer.param_groups = [group]
                train(optimizer, 1, step)
            optimizer.param_groups = groups
            optimizer.load_state_dict(reloaded(optimizer.state_dict()))
        return optimizer

    ours, theirs = run(lowbit.AdamW, full_precision=["c", "d"]), run(torch.optim.AdamW)
    assert error(flat(copies(ours)), flat(copies(theirs)), flat(weights(MATRIX, VECTOR) * 2)) < 0.03
    assert exact_names(ours) == {"c (flat 0)"}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda params: lowbit.AdamW(params, full_precision="a"), "'a' and 'b' have become one"),
        (lowbit.LAMB, "needs whole parameters"),
        (lambda params: lowbit.Optimizer(params, optax.lamb(0.1)), "needs whole parameters"),
    ],
)
def test_what_cannot_work_on_a_flat_parameter_is_refused(make, message):
    optimizer = flattened(make(zip("ab", weights(MATRIX, VECTOR))))
    with pytest.raises(ValueError, match=message):
        train(optimizer, 1)
    assert_same(flat(copies(optimizer)), flat(weights(MATRIX, VECTOR)))
