"""Records tests/fixtures/torch-peers.pt by running lpmm's and FlashOptim's own code on the CPU.

    PYTHONPATH=low-bit-optimizers:flashoptim python -m tests.torch.record_peers

The path has a clone of thu-ml/low-bit-optimizers, which needs yacs, and FlashOptim 0.1.4 unpacked. Both want a GPU, so
FlashOptim's kernels run in Triton's interpreter, and `pack` and `unpack` below stand in for lpmm's CUDA extension.
"""

import contextlib
import io
import os
import pathlib
import sys
import tempfile
import types
from unittest import mock

import torch

from tests.torch.helpers import MATRIX, give_gradients, train, weights

FILE = pathlib.Path(__file__).resolve().parents[1] / "fixtures" / "torch-peers.pt"
RATE, STEPS = 0.01, 5
# The class, its arguments, and the settings of lpmm's second moment or, for SGD, of its only one.
LPMM = {
    **{
        x: ("AdamW", {}, {"SCALE_TYPE": x})
        for x in ("group", "rank1", "rank1-group", "tensor", "dim0", "dim1", "dim01")
    },
    "dim10, 5 bits": ("AdamW", {}, {"SCALE_TYPE": "dim10", "BITS": 5}),
    "2 bits": ("AdamW", {}, {"BITS": 2, "GROUP_SIZE": 256}),
    "unpacked": ("AdamW", {}, {"ROUND_TYPE": "nearest", "BITS": 8}),
    "factored": ("AdamW", {"factor_second_moment": True}, {}),
    "SGD": ("SGD", {"momentum": 0.9, "dampening": 0.2}, {}),
}
FLASHOPTIM = {
    "AdamW": ("FlashAdamW", {"weight_decay": 0.5}),
    "AdamW in bfloat16": ("FlashAdamW", {"weight_decay": 0.0, "master_weight_bits": 24}),
    "AdamW with 32-bit weights": ("FlashAdamW", {"weight_decay": 0.0, "master_weight_bits": 32}),
    "decouple_lr": ("FlashAdamW", {"weight_decay": 0.005, "decouple_lr": True}),
    "Adam": ("FlashAdam", {"weight_decay": 0.5}),
    "Lion": ("FlashLion", {}),
    "SGD": ("FlashSGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.5}),
}


def record(optimizer, master=lambda param: param.detach().clone()):
    """Its state dict after some steps, and its next update from the first weights, in learning rates."""
    (param,) = optimizer.param_groups[0]["params"]
    train(optimizer, STEPS)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    param.data.copy_(weights(MATRIX)[0])
    before = master(param)
    give_gradients([param], STEPS)
    optimizer.step()
    case = {"saved": torch.load(io.BytesIO(file.getvalue()), weights_only=False)}
    case["update"] = ((master(param) - before) / RATE).half()
    if param.dtype == torch.bfloat16:
        case["residual"] = (before - weights(MATRIX, dtype=param.dtype)[0].detach()).bfloat16()
    return case


def shifts(bits):
    return torch.arange(0, 8, bits if 8 % bits == 0 else 8)


def pack(values, table, bits, stochastic):
    codes = (values.reshape(-1, 1) - table).abs().argmin(1).reshape(-1, len(shifts(bits)))
    return torch.nn.functional.pad((codes << shifts(bits)).sum(1), (0, 1)).to(torch.uint8).view(torch.int8)


def unpack(packed, table, bits, groups, size):
    codes = (packed[:-1].view(torch.uint8)[:, None] >> shifts(bits)) & (2**bits - 1)
    return table[codes].reshape(groups, size)


def lpmm_cases():
    extension = types.SimpleNamespace(pack_nonlinear=pack, unpack_nonlinear=unpack)
    sys.modules["lpmm.cpp_extension"] = types.SimpleNamespace(quantization=extension)
    sys.modules["lpmm.cpp_extension.quantization"] = extension
    import lpmm

    for case, (name, arguments, settings) in LPMM.items():
        with contextlib.redirect_stdout(None):
            optimizer = getattr(lpmm.optim, name)(weights(MATRIX), RATE, **arguments)
        config = optimizer.qconfig.QUANT["M" if name == "SGD" else "SQM"]
        for key, value in settings.items():
            config[key].update(DEFAULT=value) if key == "SCALE_TYPE" else config.update({key: value})
        yield f"lpmm {case}", record(optimizer)


def flashoptim_cases():
    import triton
    import triton.language as tl

    with mock.patch.object(triton, "autotune", lambda **_: triton.heuristics({"BLOCK_SIZE_N": lambda _: 1024})):
        from flashoptim import optimizers
    optimizers._get_sm_count = lambda *_: 1
    optimizers.libdevice = types.SimpleNamespace(copysign=lambda size, sign: tl.where(sign < 0, -size, size))

    def master(param):
        errors = optimizer.state[param].get("error_bits")
        return param.detach().clone() if errors is None else optimizers.reconstruct_fp32_param(param.detach(), errors)

    with mock.patch("torch.cuda.is_available", lambda: True), mock.patch.object(torch.Tensor, "is_cuda", True):
        for case, (name, arguments) in FLASHOPTIM.items():
            params = weights(MATRIX, dtype=torch.bfloat16 if "master_weight_bits" in arguments else torch.float32)
            optimizer = getattr(optimizers, name)(params, RATE, fused=False, **{"master_weight_bits": None} | arguments)
            yield f"FlashOptim {case}", record(optimizer, master)


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # lpmm writes its settings to a file.
        torch.save(dict(lpmm_cases()) | dict(flashoptim_cases()), FILE)
