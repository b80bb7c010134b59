"""A tensor as strides into a buffer, so that reshaping, transposing and slicing cost nothing."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple, Self

import numpy as np

from autotune.errors import Error
from autotune.tensor import Array, Shape, Tensor


def broadcast(*shapes: Sequence[int]) -> Shape:
    sizes = [set(each) - {1} for each in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(each) > 1 for each in sizes):
        raise Error(f"the shapes {' and '.join(str(tuple(s)) for s in shapes)} do not broadcast")
    return tuple(max(each, default=1) for each in reversed(sizes))


def merged_axes(shape: Sequence[int], strides: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """Return the fewest axes that visit the same elements in the same order."""
    axes: list[tuple[int, int]] = []
    for length, stride in zip(shape, strides, strict=True):
        if axes and axes[-1][1] == length * stride:
            axes[-1] = (axes[-1][0] * length, stride)
        elif length > 1:
            axes.append((length, stride))
    return tuple(axes) or ((1, 0),)


class View(NamedTuple):
    buffer: str
    dtype: str
    shape: Shape
    strides: Shape  # in elements
    offset: int = 0

    @staticmethod
    def of(buffer: str, tensor: Tensor) -> "View":
        """The whole buffer, in row-major order."""
        strides = tuple(math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape)))
        return View(buffer, tensor.dtype, tuple(tensor.shape), strides)

    @property
    def tensor(self) -> Tensor:
        return Tensor(self.shape, self.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        """Whether it starts its buffer, in row-major order."""
        in_order = merged_axes([self.size], [1])
        return not self.offset and merged_axes(self.shape, self.strides) == in_order

    @property
    def is_broadcast(self) -> bool:
        return any(n > 1 and not stride for n, stride in zip(self.shape, self.strides, strict=True))

    @property
    def order(self) -> list[int]:
        """The axes as they lie in memory, outermost first. Those of length 1 keep their places."""
        long = [axis for axis, length in enumerate(self.shape) if length > 1]
        lying = iter(
            long if self.is_broadcast else sorted(long, key=lambda a: -abs(self.strides[a]))
        )
        return [next(lying) if axis in long else axis for axis in range(self.rank)]

    def permuted(self, order: Sequence[int]) -> Self:
        shape, strides = (
            tuple(each[axis] for axis in order) for each in (self.shape, self.strides)
        )
        return self._replace(shape=shape, strides=strides)

    def unpermuted(self, order: Sequence[int]) -> Self:
        return self.permuted(np.argsort(order).tolist())

    def transposed(self) -> Self:
        """With its last two axes exchanged."""
        return self.permuted([*range(self.rank - 2), -1, -2])

    def expanded(self, shape: Sequence[int]) -> Self:
        if broadcast(self.shape, shape) != tuple(shape):
            raise Error(f"the shape {self.shape} does not broadcast to {tuple(shape)}")
        own = [stride if n > 1 else 0 for n, stride in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=tuple(shape), strides=(*[0] * (len(shape) - self.rank), *own))

    def sliced(self, axis: int, places: range) -> Self:
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + places.start * strides[axis]
        shape[axis], strides[axis] = len(places), strides[axis] * places.step
        return self._replace(shape=tuple(shape), strides=tuple(strides), offset=offset)

    def reshaped(self, shape: Sequence[int]) -> Self | None:
        """None if that takes a copy."""
        axes, strides = list(merged_axes(self.shape, self.strides)), list[int]()
        length, stride = 1, 1
        for wanted in reversed(shape):
            if length == 1 and wanted > 1:
                length, stride = axes.pop()
            if length % wanted:
                return None
            strides.insert(0, stride)
            length, stride = length // wanted, stride * wanted
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def read(self, buffer: Array) -> Array:
        """Its elements, as a NumPy view of what its buffer holds."""
        flat = buffer.reshape(-1)[self.offset :]
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(flat, self.shape, strides, writeable=False)
