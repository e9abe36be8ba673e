"""Takes each gradient as soon as the backward pass has it, so that they are never all held."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.nn.parameter import is_lazy

from .._tensors import from_local, is_flattened, local
from ..state import CompactSum, Entry, Group, PlainSum

_NORM_EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_
# A sum takes one dither step for each gradient, so each optimizer step starts this far from the last one's start.
_STRIDE = 1021


class InBackward(contextlib.ExitStack):
    """The hooks of `step_in_backward`, which `close` removes."""

    def __init__(self, take: Callable[[Group, torch.Tensor], None]) -> None:
        super().__init__()
        self._take = take
        self._hooked: set[torch.Tensor] = set()

    def hook(self, groups: list[Group]) -> None:
        """Hooks the trainable parameters that have no hook yet."""
        is_distributed = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        for group in groups:
            for param in group["params"]:
                if not param.requires_grad or param in self._hooked:
                    continue
                if is_flattened(param) or (is_distributed and not isinstance(param, DTensor)):
                    raise RuntimeError(
                        "Under DDP or FSDP1, gradients would be taken before they are averaged. Use FSDP2."
                    )
                if is_lazy(param):
                    raise RuntimeError("A lazy module's parameters cannot be hooked. Run a forward pass first.")
                self.enter_context(param.register_post_accumulate_grad_hook(functools.partial(self._take, group)))
                self._hooked.add(param)


class Accumulators:
    """The sum of each parameter's gradients since the last step."""

    def __init__(self, bits: int, max_norm: float | None) -> None:
        self._bits, self._max_norm = bits, max_norm
        self._sums: dict[torch.Tensor, PlainSum | CompactSum] = {}

    def add(self, param: torch.Tensor, gradient: torch.Tensor, entry: Entry, dither_step: torch.Tensor) -> None:
        """`dither_step` is that of the parameter's state, so that a resumed run rounds its sums alike."""
        part, setting = local(gradient), entry.setting(param)
        if param in self._sums:
            self._sums[param].add(part)
        elif setting.exact or part.is_sparse or part.numel() < setting.block_size:
            self._sums[param] = PlainSum(part)
        else:
            self._sums[param] = CompactSum(part, self._bits, setting, dither_step.to(part.device) * _STRIDE)

    def clear(self) -> None:
        self._sums.clear()

    def release(self) -> None:
        """Gives the sums back as ordinary gradients."""
        for batch in self.batches(None):
            for param, total in batch.items():
                param.grad = total if param.grad is None else param.grad + total

    def norm(self) -> torch.Tensor | None:
        """That of all the sums together, if there are any. For DTensors this is a collective."""
        by_split = collections.defaultdict(list)
        for param, total in self._sums.items():
            split = (param.device_mesh, param.placements) if isinstance(param, DTensor) else None
            by_split[split, param.device].append(total.squares())
        parts = []
        for (split, _), squares in by_split.items():
            part = torch.stack(squares).sum()
            if split:
                placements = [Replicate() if x.is_replicate() else Partial() for x in split[1]]
                part = DTensor.from_local(part, split[0], placements).full_tensor()
            parts.append(part)
        return torch.stack([x.to(parts[0].device) for x in parts]).sum().sqrt() if parts else None

    def batches(self, norm: torch.Tensor | None) -> Iterator[dict[torch.Tensor, torch.Tensor]]:
        """Takes out the sums, clipped by their `norm`: the plain ones together, then each compact one alone."""
        scale = torch.ones((), dtype=torch.float32, device="cpu")
        if norm is not None and self._max_norm is not None:
            scale = (self._max_norm / (norm + _NORM_EPS)).clamp(max=1)
        # By the parameter and not by its sum, so that every process takes the same parameters together.
        alone = [x for x, total in self._sums.items() if isinstance(total, CompactSum) or isinstance(x, DTensor)]
        together = list(self._sums.keys() - set(alone))
        for params in (together, *([param] for param in alone)):
            yield {param: from_local(self._sums.pop(param).total(scale), param) for param in params}
