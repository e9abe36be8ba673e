"""How an array is cut into blocks, and the shapes that its codes and scales take."""

import math
from typing import NamedTuple


class Layout(NamedTuple):
    """An array seen as rows, each cut into blocks. A row's last block may be short.

    Attributes:
        shape: The array's shape.
        axes: How many trailing axes make up a row.
        block: Elements in a full block.
    """

    shape: tuple[int, ...]
    axes: int
    block: int

    @classmethod
    def of(cls, shape: tuple[int, ...], block: int) -> "Layout":
        """Rows are the last axis, joined with those before it only until they hold a whole block."""
        axes = 1
        while axes < len(shape) and math.prod(shape[-axes:]) < block:
            axes += 1
        return cls(tuple(shape), axes, block)

    @property
    def leading(self) -> tuple[int, ...]:
        return self.shape[: -self.axes]

    @property
    def rows(self) -> int:
        return math.prod(self.leading)

    @property
    def columns(self) -> int:
        return math.prod(self.shape[-self.axes :])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def blocks_per_row(self) -> int:
        return -(-self.columns // self.block)

    @property
    def tail(self) -> int:
        """Elements in each row's short block, or 0 if there is none."""
        return self.columns % self.block

    @property
    def scales_shape(self) -> tuple[int, ...]:
        return self._per_row(self.blocks_per_row)

    def codes_shape(self, per_byte: int) -> tuple[int, ...]:
        """The shape of codes packed `per_byte` to a byte: the array's, with one axis shortened where one divides."""
        for axis in reversed(range(len(self.leading), len(self.shape))):
            if self.shape[axis] % per_byte == 0:
                return (*self.shape[:axis], self.shape[axis] // per_byte, *self.shape[axis + 1 :])
        return self._per_row(-(-self.columns // per_byte))

    def _per_row(self, count: int) -> tuple[int, ...]:
        # The rank is kept so that the parameter's partition spec applies.
        return (*self.leading, count, *[1] * (self.axes - 1))
