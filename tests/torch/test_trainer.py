"""Hugging Face's Trainer, on a tiny GPT-2."""

import math

import pytest
import torch

import lowbit_optax.torch as lowbit

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from examples import finetune_trainer  # noqa: E402
from tests.torch.helpers import error, flat  # noqa: E402

VOCABULARY = 64


def tiny():
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "n_positions": 64, "n_embd": 64, "n_inner": 192, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def test_the_example_reaches_torchs_loss_and_resumes_exactly():
    tokens = (torch.arange(100)[:, None] + torch.arange(16)) % 8
    losses = finetune_trainer.compare(tiny, tokens, 30)
    gain = math.log(VOCABULARY) - losses[None]
    assert gain > 0.5
    assert losses[8] == pytest.approx(losses[None], abs=0.01 * gain)
    assert losses[4] == pytest.approx(losses[None], abs=0.05 * gain)


def test_a_job_through_tritons_launcher(triton_route, take_route, tmp_path):
    def trained(bits):
        return finetune_trainer.finetune(tiny(), tokens, 4, bits, tmp_path).model.parameters()

    tokens = (torch.arange(100)[:, None] + torch.arange(16)) % 8
    expected = flat(trained(None))
    take_route(triton_route)
    assert error(flat(trained(8)), expected, flat(tiny().parameters())) < 0.02


def test_training_arguments_groups_and_path_rules_are_honoured(tmp_path):
    args = transformers.TrainingArguments(
        tmp_path, learning_rate=7e-4, adam_beta1=0.8, adam_beta2=0.95, adam_epsilon=1e-6, weight_decay=0.2
    )

    def made(choice):
        return transformers.Trainer(model, args, optimizer_cls_and_kwargs=choice).create_optimizer()

    def described(optimizer):
        keys = ("lr", "betas", "eps", "weight_decay")
        return [([*map(id, group["params"])], *map(group.get, keys)) for group in optimizer.param_groups]

    model = tiny()
    model.transformer.wpe.requires_grad_(False)
    ours = made(lowbit.for_trainer(args, bits=4, full_precision="*wte*"))
    assert described(ours) == described(made(None))
    assert {row.path for row in ours.summary().rows if row.reason == "full_precision"} == {"transformer.wte.weight"}
    group = made(lowbit.for_trainer(args, lowbit.AdEMAMix, eps=0.1)).param_groups[0]
    assert (group["lr"], group["betas"], group["eps"]) == (7e-4, (0.8, 0.95, 0.9999), 0.1)
