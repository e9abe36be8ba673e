"""A parameter's gradients, summed in 16 or 8 bits."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch

from ... import fusion
from ...blocks import Layout
from ...formats import FORMATS, Codec
from ...transforms import Storage
from .. import launch
from .._tensors import Spec
from ._options import Setting
from ._recipe import launcher_for

_PATH, _SALT = "gradient", 0x5EED  # The salt keeps its dither apart from the moments'.
_SCALAR = Spec.of_type((), torch.float32)
_NO_NUMBERS = [0.0]  # A routine takes at least one.


class PlainSum:
    """For gradients that are small, sparse or of a type that is not quantized. It adds as autograd does."""

    def __init__(self, gradient: torch.Tensor) -> None:
        self._total = gradient.clone()  # FSDP2's is a view, and would keep its whole layer's gradients alive.

    def add(self, gradient: torch.Tensor) -> None:
        self._total = gradient + self._total if self._total.is_sparse else self._total.add_(gradient)

    def squares(self) -> torch.Tensor:
        values = self._total.coalesce().values() if self._total.is_sparse else self._total
        return torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32)).square().float()

    def total(self, scale: torch.Tensor) -> torch.Tensor:
        return self._total.mul_(scale.to(self._total.device))


class CompactSum:
    """Each addition is rounded without bias, in place. Its methods are those of `PlainSum`."""

    def __init__(self, gradient: torch.Tensor, bits: int, setting: Setting, dither_step: torch.Tensor) -> None:
        self._device = gradient.device
        self._kernels = _kernels(Spec.of(gradient), bits, setting.block_size, setting.implementation, self._device)
        self._stored = [torch.zeros(x.shape, dtype=x.dtype, device=self._device) for x in self._kernels.stored]
        self._dither_step, self._squares = dither_step, torch.zeros((), dtype=torch.float32, device=self._device)
        self.add(gradient)

    def add(self, gradient: torch.Tensor) -> None:
        gradient = gradient.to_dense()
        self._kernels.gradient.check(gradient, "A gradient that is added to an earlier one")
        tensors = [*self._stored, self._dither_step, self._squares, gradient]
        launch.run([launch.Job.of(self._kernels.add, tensors, _NO_NUMBERS)])

    def squares(self) -> torch.Tensor:
        """The sum of the total's squares."""
        return self._squares

    def total(self, scale: torch.Tensor) -> torch.Tensor:
        """The total times `scale`, in the gradients' type."""
        spec = self._kernels.gradient
        total = torch.empty(spec.shape, dtype=spec.dtype, device=self._device)
        tensors = [total, *self._stored, scale.to(self._device)]
        launch.run([launch.Job.of(self._kernels.read, tensors, _NO_NUMBERS)])
        return total


@dataclasses.dataclass
class _SumKernels:
    """The routines for one shape and type of gradient."""

    gradient: Spec
    bits: int
    block: int
    implementation: str | None
    device: torch.device

    def __post_init__(self) -> None:
        format = FORMATS[f"mean{self.bits}"]  # that of `accumulate`
        self._codec, self._layout = Codec((format,), (None,)), Layout.of(self.gradient.shape, self.block)
        storage = Storage(format.name, str(self.bits), self.gradient.shape, self.block)
        self.stored = list(map(Spec.of, storage.types(self._layout)))
        step = Spec.of(jax.ShapeDtypeStruct((), np.uint32))
        where = self.device, launcher_for(self.implementation, self.device)
        self.add = launch.Routine(self._add, [*self.stored, step, _SCALAR, self.gradient], 4, 1, *where)
        self.read = launch.Routine(self._read, [self.gradient, *self.stored, _SCALAR], 1, 1, *where)

    def _add(self, arrays: list[jax.Array], _: list[jax.Array]) -> list[jax.Array]:
        codes, scales, step, _squares, gradient = arrays
        old = fusion.Encoded([codes], [scales])
        total = self._decoded(old) + gradient.astype(np.float32)
        new = fusion.encode(self._codec, self._layout, [total], old, step, _SALT, self.implementation)
        return [*new.arrays, step + 1, jnp.sum(total * total)]

    def _read(self, arrays: list[jax.Array], _: list[jax.Array]) -> list[jax.Array]:
        result, codes, scales, scale = arrays
        total = self._decoded(fusion.Encoded([codes], [scales]))
        return [(total * scale).astype(result.dtype)]

    def _decoded(self, stored: fusion.Encoded) -> jax.Array:
        return fusion.decode(self._codec, self._layout, stored, _PATH, self.implementation)[0]


_kernels = functools.lru_cache(maxsize=4096)(_SumKernels)
