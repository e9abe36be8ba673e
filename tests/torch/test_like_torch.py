"""torch's own inputs and error inputs for each namesake, and arguments as a configuration file gives them."""

import re
import warnings

import pytest
import torch

import lowbit_optax.torch as lowbit
from tests.torch.helpers import MATRIX, assert_same, copies, error, flat, reloaded, train, weights

pytest.importorskip("expecttest")
from torch.testing._internal import common_optimizers

NAMESAKES = {x.optim_cls.__name__: x for x in common_optimizers.optim_db if hasattr(lowbit, x.optim_cls.__name__)}
# What torch refuses only because its own kernels cannot do it. docs/torch.md lists these.
ACCEPTED = "as a Tensor is not supported|must be either both floats or both Tensors"
SMALL = (4, 8)


@pytest.mark.parametrize("name", NAMESAKES)
def test_torchs_inputs_step_and_resume_as_in_torch(name):
    info = NAMESAKES[name]
    inputs = common_optimizers._get_optim_inputs_including_global_cliquey_kwargs("cpu", torch.float32, info)
    assert len(inputs) >= 5
    for case in inputs:
        if case.kwargs.get("differentiable"):
            with pytest.raises(ValueError, match="differentiable=True"):
                getattr(lowbit, name)(weights(SMALL), **case.kwargs)
            continue
        # Beside small weights, float32 resolves the smallest of these steps.
        theirs = info.optim_cls([torch.nn.Parameter(weights(SMALL)[0].detach() / 8)], **case.kwargs)
        start, ours = flat(copies(theirs)), getattr(lowbit, name)(copies(theirs), **case.kwargs)
        train(ours, 3)
        resumed = getattr(lowbit, name)(copies(ours))
        resumed.load_state_dict(reloaded(ours.state_dict()))
        assert_same(train(resumed, 3, 3), actual := train(ours, 3, 3))
        # torch's Muon orthogonalises in bfloat16.
        assert error(actual, train(theirs, 6), start) < (0.03 if name == "Muon" else 1e-4), case


@pytest.mark.parametrize("name", NAMESAKES)
def test_torchs_error_inputs_raise_as_in_torch(name):
    cases = NAMESAKES[name].optim_error_inputs_func("cpu", torch.float32)
    assert len(cases) >= 7
    for case in cases:
        params, arguments = case.optimizer_error_input.params, case.optimizer_error_input.kwargs
        params = weights(SMALL) if params is None else params
        if re.search(ACCEPTED, case.error_regex):
            assert train(getattr(lowbit, name)(params, **arguments), 1).ne(flat(weights(SMALL))).all()
            continue
        with warnings.catch_warnings(), pytest.raises(case.error_type, match=case.error_regex):
            warnings.simplefilter("error")
            getattr(lowbit, name)(params, **arguments).step()


@pytest.mark.parametrize(
    ("kind", "strings", "values"),
    [
        (
            lowbit.AdamW,
            {"lr": "1e-2", "betas": "0.8,0.9", "amsgrad": "False", "maximize": "true", "bits": "4", "min_size": "64"},
            {"lr": 0.01, "betas": (0.8, 0.9), "maximize": True, "bits": 4, "min_size": 64},
        ),
        (
            lowbit.AdamW,
            {"betas": ["0.8", "0.9"], "bits": "{mu: 8, nu: 32}", "weight_rounding": "null", "capturable": "false"},
            {"betas": [0.8, 0.9], "bits": {"mu": 8, "nu": 32}},
        ),
        (lowbit.AdamW, {"full_precision": "a*, b", "offload": "False"}, {"full_precision": ["a*", "b"]}),
        (lowbit.AdamW, {"full_precision": "['a*']", "bits": "fp8"}, {"full_precision": "a*", "bits": "fp8"}),
        (lowbit.AdamW, {"full_precision": "[ab]"}, {"full_precision": True}),
        (lowbit.SGD, {"momentum": "0"}, {}),
        (lowbit.AdEMAMix, {"t_alpha": "None", "t_beta3": "100"}, {"t_beta3": 100}),
        (lowbit.AnyPrecisionAdamW, {"momentum_dtype": "torch.bfloat16"}, {"momentum_dtype": torch.bfloat16}),
    ],
)
def test_arguments_may_be_strings(kind, strings, values):
    def described(optimizer):
        return {name: optimizer.param_groups[0][name] for name in optimizer.defaults}, optimizer.summary().rows

    params = list(zip("ab", weights(MATRIX, MATRIX)))
    expected = described(kind(params, **values))
    assert described(kind(params, **strings)) == expected
    assert described(kind([{"params": params, **strings}])) == expected


@pytest.mark.parametrize("arguments", [{"amsgrad": "nope"}, {"lr": "fast"}, {"bits": "four"}, {"offload": "maybe"}])
def test_a_string_that_means_nothing_is_refused(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        lowbit.AdamW(weights(MATRIX), **arguments)
