"""A float32 tensor that stands for a quantized moment, and holds no memory of its own until it is written."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ._packed import Packed
from ._values import Reader, Rows, read_all

aten = torch.ops.aten
Viewing = Callable[[torch.Tensor], torch.Tensor]


@dataclasses.dataclass(eq=False)
class Source:
    """What all the views of one moment read.

    A write cannot go straight into the codes: a first moment is stored over the root of the second, and would be lost
    if it were written while that is still zero. So it waits in float32 for the next step.

    Attributes:
        name: torch's name for the moment.
        shape: That of this process's part of the parameter.
        decode: Reads it, unless it has been written.
        packed: The codes that `decode` reads, if they are ours.
        written: The moment in float32, from the first write on.
        writes: Counts the writes to all sources, so that a step can see at once that there has been none.
    """

    name: str
    shape: tuple[int, ...]
    device: torch.device
    decode: Reader
    packed: Packed | None = None
    written: torch.Tensor | None = None
    writes: ClassVar[int] = 0

    def read(self, rows: Rows) -> torch.Tensor:
        return self.decode(rows) if self.written is None else self.written[rows]

    def tensor(self) -> torch.Tensor:
        if self.written is not None:
            return self.written
        if self.packed and not self.packed.is_divisible:
            return self.decode(...).to(self.device, copy=True)
        return read_all(self.decode, self.shape, self.device)

    def write(self, tensor: torch.Tensor) -> None:
        self.become(Source(self.name, tuple(tensor.shape), tensor.device, tensor.__getitem__, written=tensor))

    def become(self, other: "Source") -> None:
        vars(self).update(vars(other))
        Source.writes += 1


class MomentView(torch.Tensor):
    """Each operation decodes the moment afresh, so a view follows the optimizer's steps as torch's own tensors do."""

    source: Source
    path: tuple[Viewing, ...]  # from the whole moment to this view of it
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: Source, path: tuple[Viewing, ...] = ()) -> "MomentView":
        like = _follow(path, torch.empty(source.shape, dtype=torch.float32, device="meta"))
        view = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=source.device
        )
        view.source, view.path = source, path
        return view

    def decoded(self) -> torch.Tensor:
        """An ordinary tensor of these values."""
        return _follow(self.path, self.source.tensor())

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in operation.tags:
            raise TypeError(f"{operation} cannot reshape a quantized moment. Assign a new tensor to its key.")
        if args and isinstance(args[0], cls):
            if operation.is_view:
                # In inference mode `to` and `reshape` arrive whole, and may turn out to be copies.
                result = operation.decompose(*args, **kwargs)
                return (
                    args[0]._viewed(lambda x: operation(x, *args[1:], **kwargs)) if result is NotImplemented else result
                )
            if operation in (aten.clone.default, aten._to_copy.default) and args[0]._can_copy_codes(kwargs):
                return args[0]._copied(kwargs.get("device") or args[0].device)
        for view in _written(operation, args, kwargs):
            view.source.write(view.source.tensor())
        args, kwargs = tree_map_only(cls, cls.decoded, (args, kwargs))
        return operation(*args, **kwargs)

    def _viewed(self, viewing: Viewing) -> "MomentView | list[MomentView]":
        like = _follow(self.path, torch.empty(self.source.shape, dtype=torch.float32, device="meta"))
        result = viewing(like)
        if not isinstance(result, torch.Tensor):
            picks = (functools.partial(lambda i, x: viewing(x)[i], i) for i in range(len(result)))
            return [MomentView(self.source, (*self.path, pick)) for pick in picks]
        is_same = (result.shape, result.stride(), result.dtype) == (like.shape, like.stride(), like.dtype)
        return MomentView(self.source, self.path if is_same else (*self.path, viewing))

    def _can_copy_codes(self, kwargs: dict[str, Any]) -> bool:
        packed = self.source.packed
        if self.path or not packed or any(type(x) is not torch.Tensor for x in packed.tensors.values()):
            return False
        keeps_layout = kwargs.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)
        return keeps_layout and kwargs.get("dtype") in (None, self.dtype)

    def _copied(self, device: torch.device) -> "MomentView":
        """State that a tool moves off its GPU and back stays small, and stays what it was."""
        assert self.source.packed
        packed, name = self.source.packed.map(lambda x: x.to(device, copy=True)), self.source.name
        return MomentView(Source(name, packed.shape, device, functools.partial(packed.read, name), packed))

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, tensor: torch.Tensor) -> None:
        if self.path:
            raise TypeError("Only a whole quantized moment can be given new data. Use copy_ for a part of one.")
        if isinstance(tensor, MomentView) and not tensor.path:
            self.source.become(tensor.source)
        else:
            self.source.write(tensor.decoded() if isinstance(tensor, MomentView) else tensor.detach().float())
        torch.Tensor.data.__set__(self, MomentView(self.source))  # type: ignore[attr-defined]

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes that hold it, which is what those who add up a state's size are asking."""
        packed = self.source.packed
        if self.path or not packed:
            return self.numel() * self.itemsize
        return sum(packed.tensors[key].nbytes for key in packed.specs(self.source.name, packed.shape))

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self.decoded().numpy(force=force)
        array.flags.writeable = False  # A write to it would be lost.
        return array

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.decoded())

    def __format__(self, spec: str) -> str:
        return format(self.decoded(), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decoded().__reduce_ex__(protocol)


def _follow(path: Sequence[Viewing], tensor: torch.Tensor) -> torch.Tensor:
    for viewing in path:
        tensor = viewing(tensor)
    return tensor


def _written(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[MomentView]:
    """The views that an operation writes to. The collectives do not declare theirs."""
    declared = operation._schema.arguments
    given = dict(zip((argument.name for argument in declared), args)) | kwargs
    for position, argument in enumerate(declared):
        is_collected = position == 0 and operation.namespace == "c10d"
        if is_collected or (argument.alias_info and argument.alias_info.is_write):
            yield from (x for x in tree_leaves(given.get(argument.name)) if isinstance(x, MomentView))
