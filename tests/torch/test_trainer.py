"""Hugging Face's Trainer, on a tiny GPT-2."""

import math

import optax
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


@pytest.mark.slow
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


def job(folder, choose, kind=transformers.Trainer, resume=None, **arguments):
    """The Trainer after a short run. `choose` makes its `optimizer_cls_and_kwargs` from its arguments."""
    settings = {"max_steps": 4, "learning_rate": 3e-3, "per_device_train_batch_size": 2, "logging_steps": 1}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False, "report_to": "none"}
    args = transformers.TrainingArguments(folder, **settings | quiet | arguments)
    rows = [
        {"input_ids": row, "labels": row} for row in (torch.arange(14)[:, None] * 3 + torch.arange(16)) % VOCABULARY
    ]
    trainer = kind(tiny(), args, train_dataset=rows, optimizer_cls_and_kwargs=choose(args))
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def distance(ours, theirs):
    return error(flat(ours.model.parameters()), flat(theirs.model.parameters()), flat(tiny().parameters()))


def norms(trainer):
    return [logs["grad_norm"] for logs in trainer.state.log_history if "grad_norm" in logs]


def test_optim_args_and_a_subclass_are_honoured(tmp_path):
    class DecaysBiases(transformers.Trainer):
        def get_decay_parameter_names(self, model):
            return [name for name, _ in model.named_parameters() if name.endswith("bias")]

    def made(text, *kind):
        args = transformers.TrainingArguments(tmp_path, optim_args=text)
        return DecaysBiases(model, args, optimizer_cls_and_kwargs=lowbit.for_trainer(args, *kind)).create_optimizer()

    model = tiny()
    model.transformer.wpe.requires_grad_(False)
    decayed, _ = made("alpha=8,beta3=0.999", lowbit.AdEMAMix).param_groups
    assert (decayed["alpha"], decayed["betas"]) == (8, (0.9, 0.999, 0.999))
    assert all(name.endswith("bias") for name in decayed["param_names"])
    optimizer = made("bits=4, betas=(0.8, 0.9), full_precision=lm_head.*,*.wpe.*")
    assert optimizer.defaults["betas"] == (0.8, 0.9)
    formats = {row.path: row.format for row in optimizer.summary().rows}
    assert (formats["transformer.wte.weight"], formats["transformer.h.0.mlp.c_fc.weight"]) == ("float32", "log4")
    for text, message in (("bitz=4", "bitz"), ("beta3=0.9", "beta3"), ("bits", "must look like")):
        with pytest.raises((TypeError, ValueError), match=message):
            made(text)


def test_a_transformation_has_one_rate_and_the_decay(tmp_path):
    ours = job(
        tmp_path,
        lambda x: lowbit.for_trainer(x, lowbit.Optimizer, transformation=optax.adam(3e-3), bits=32),
        weight_decay=5.0,
    )
    assert distance(ours, job(tmp_path, lambda _: None, weight_decay=5.0)) < 0.01


def test_a_job_resumes_at_another_width(tmp_path):
    whole = job(tmp_path, lowbit.for_trainer, save_strategy="steps", save_steps=2)
    resumed = job(tmp_path, lowbit.for_trainer, resume=str(tmp_path / "checkpoint-2"), optim_args="bits=4")
    assert resumed.optimizer.optimizer.summary().bytes < 0.7 * whole.optimizer.optimizer.summary().bytes
    assert distance(resumed, whole) < 0.1


@pytest.mark.parametrize(("passes", "max_norm"), [(3, 0.5), (1, 0)])
def test_stepping_in_backward_honours_accumulation_and_clipping(passes, max_norm, tmp_path):
    class Watched(transformers.Trainer):
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            assert all(param.grad is None for param in model.parameters())
            return loss

    # A large epsilon makes Adam's step depend on the gradient's size. The third step has one batch left.
    arguments = {"gradient_accumulation_steps": passes, "max_grad_norm": max_norm, "adam_epsilon": 0.01}
    theirs = job(tmp_path, lambda _: None, **arguments)
    ours = job(tmp_path, lambda args: lowbit.for_trainer(args, step_in_backward=True), Watched, **arguments)
    assert distance(ours, theirs) < 0.02
    assert norms(ours) == (pytest.approx(norms(theirs), rel=1e-3) if max_norm else [])
    assert min(norms(theirs)) > 2 * max_norm
    ours.model(torch.arange(4)[None]).logits.sum().backward()
    assert ours.model.lm_head.weight.grad is not None
