"""Opens the peers' files without the peers, and strips their containers."""

import collections
import functools
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch.types import FileLike

from .._tensors import whole

BITSANDBYTES = "__bnb_optimizer_quant_state__"
_TORCHAO = {"OptimState8bit": "subclass_8bit", "OptimState4bit": "subclass_4bit", "OptimStateFp8": "subclass_fp8"}


def load(file: FileLike) -> dict[str, Any]:
    """Reads a checkpoint onto the CPU with `weights_only=True`, without torchao or lpmm being installed.

    Their files name classes of their own. Inert stand-ins take the place of those, which `load_state_dict` reads.

    Args:
        file: A path or a file, as for `torch.load`.

    Example:
        >>> import io, torch, lowbit_optax.torch as lowbit
        >>> model, file = torch.nn.Linear(128, 64), io.BytesIO()
        >>> torch.save(torch.optim.AdamW(model.parameters()).state_dict(), file)
        >>> lowbit.AdamW(model.parameters()).load_state_dict(lowbit.load(io.BytesIO(file.getvalue())))
    """
    stand_ins = [
        (kind, f"torchao.{package}.{_TORCHAO[kind.__name__]}.{kind.__name__}")
        for package in ("optim", "prototype.low_bit_optim")
        for kind in _stand_ins()
    ]
    with torch.serialization.safe_globals([*stand_ins, (collections.OrderedDict, "yacs.config.CfgNode")]):
        return torch.load(file, map_location="cpu", weights_only=True)


@functools.cache
def _stand_ins() -> list[type]:
    def refuse(cls: type, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"This {cls.__name__} is only for load_state_dict. Install torchao to compute with it.")

    members = {"__torch_dispatch__": classmethod(refuse), "__repr__": lambda self: type(self).__name__}
    return [type(name, (torch.Tensor,), members) for name in _TORCHAO]


def plain(state: Mapping[str, Any]) -> dict[str, Any]:
    """A peer's state as whole tensors on the CPU, in plain containers."""

    def convert(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = whole(value)
            if type(value).__name__ in _TORCHAO:
                parts = {name: getattr(value, name, None) for name in ("codes", "scale", "qmap")}
                return convert(parts | {"shape": tuple(value.shape)})
            return value.detach().cpu()
        if isinstance(value, Mapping):
            return {key: convert(item) for key, item in value.items() if item is not None}
        return list(map(convert, value)) if isinstance(value, list | tuple) else value

    state = convert(state)
    return {**state.pop(BITSANDBYTES, {}), **state}
