"""A view describes strided access to a flat buffer.

A network's tensors are views, so that reshaping, transposing and slicing cost nothing. Workloads
that read with strides hold views too.
"""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple, Self

import numpy as np

from autotune.errors import Error
from autotune.extent import Unequal, is_symbolic, magnitude
from autotune.tensor import Array, Shape, Tensor


def broadcast(*shapes: Sequence[int]) -> Shape:
    sizes = [set(each) - {1} for each in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if clash := next((sorted(each, key=repr) for each in sizes if len(each) > 1), None):
        if is_symbolic(clash):
            raise Unequal(clash[0], clash[-1])
        raise Error(f"the shapes {' and '.join(str(tuple(s)) for s in shapes)} do not broadcast")
    return tuple(each.pop() if each else 1 for each in reversed(sizes))


def same_size(first: int, *others: int) -> int:
    """Return a size that must be the same in several places."""
    if (other := next((each for each in others if each != first), None)) is None:
        return first
    if is_symbolic(first, other):
        raise Unequal(first, other)
    raise Error(f"it needs the sizes {first} and {other} to be equal")


class View(NamedTuple):
    """Strides, the offset and the buffer's size all count elements."""

    buffer: str  # It is empty inside a workload, which may be called on any buffer.
    dtype: str
    shape: Shape
    strides: Shape
    offset: int
    buffer_size: int

    @staticmethod
    def of(buffer: str, tensor: Tensor) -> "View":
        """Return the view of a whole buffer, in row-major order."""
        strides = tuple(math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape)))
        return View(buffer, tensor.dtype, tuple(tensor.shape), strides, 0, tensor.size)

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
    def axes(self) -> list[tuple[int, int]]:
        """Return each axis's length and stride, outermost first."""
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def reach(self) -> tuple[int, int]:
        """Return the lowest and the highest position in the buffer that the view reads."""
        spans = [(length - 1) * stride for length, stride in self.axes]
        backwards, forwards = sum(min(n, 0) for n in spans), sum(max(n, 0) for n in spans)
        return self.offset + backwards, self.offset + forwards

    @property
    def is_dense(self) -> bool:
        """Return whether the view is the start of its buffer, in row-major order."""
        in_order = self.with_axes([(self.size, 1)])
        return not self.offset and self.merged() == in_order.merged()

    @property
    def is_whole(self) -> bool:
        """Return whether the view is all of its buffer, in row-major order."""
        return self.is_dense and self.size == self.buffer_size

    @property
    def order(self) -> list[int]:
        """Return the axes as they lie in memory, outermost first. Axes of length 1 stay put."""
        long = [axis for axis, length in enumerate(self.shape) if length != 1]
        is_broadcast = not all(self.strides[axis] for axis in long)
        lying = iter(
            long if is_broadcast else sorted(long, key=lambda a: -magnitude(self.strides[a]))
        )
        return [next(lying) if axis in long else axis for axis in range(self.rank)]

    def check(self) -> None:
        if is_symbolic(self):  # The validation of a schedule checks it at an example's sizes.
            return
        lowest, highest = self.reach
        if lowest < 0 or highest >= self.buffer_size:
            raise Error(f"{self} reaches outside its buffer")

    def with_axes(self, axes: Sequence[tuple[int, int]]) -> Self:
        return self._replace(shape=tuple(n for n, _ in axes), strides=tuple(n for _, n in axes))

    def merged(self) -> Self:
        """Return a view of the same elements in the same order, with the fewest axes."""
        axes: list[tuple[int, int]] = []
        for length, stride in self.axes:
            if axes and axes[-1][1] == length * stride:
                axes[-1] = (axes[-1][0] * length, stride)
            elif length != 1:
                axes.append((length, stride))
        return self.with_axes(axes or [(1, 0)])

    def trimmed(self) -> Self:
        """Return the same access to the smallest buffer that can hold it."""
        lowest, highest = self.reach
        return self._replace(offset=self.offset - lowest, buffer_size=highest - lowest + 1)

    def permuted(self, order: Sequence[int]) -> Self:
        axes = self.axes
        return self.with_axes([axes[axis] for axis in order])

    def unpermuted(self, order: Sequence[int]) -> Self:
        return self.permuted(np.argsort(order).tolist())

    def transposed(self) -> Self:
        """Exchange the last two axes."""
        return self.permuted([*range(self.rank - 2), -1, -2])

    def expanded(self, shape: Sequence[int]) -> Self:
        if broadcast(self.shape, shape) != tuple(shape):
            raise Error(f"the shape {self.shape} does not broadcast to {tuple(shape)}")
        own = [stride if length != 1 else 0 for length, stride in self.axes]
        return self._replace(shape=tuple(shape), strides=(*[0] * (len(shape) - self.rank), *own))

    def sliced(self, axis: int, places: range) -> Self:
        return self.narrowed(axis, places.start, len(places), places.step)

    def narrowed(self, axis: int, start: int, length: int, step: int = 1) -> Self:
        """Slice an axis as `sliced` does, but by extents, which a range cannot hold."""
        axes, stride = self.axes, self.strides[axis]
        axes[axis] = length, stride * step
        return self.with_axes(axes)._replace(offset=self.offset + start * stride)

    def reshaped(self, shape: Sequence[int]) -> Self | None:
        """Return None if strides cannot describe the new shape, so that it needs a copy."""
        if not self.size:
            return self._replace(shape=tuple(shape), strides=(0,) * len(shape))
        axes, strides = self.merged().axes, list[int]()
        length, stride = 1, 1
        for wanted in reversed(shape):
            if length == 1 and wanted != 1:
                length, stride = axes.pop()
            if length % wanted:
                return None
            strides.insert(0, stride)
            length, stride = length // wanted, stride * wanted
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def read(self, buffer: Array) -> Array:
        """Return the elements as a read-only NumPy view of what the buffer holds."""
        flat = buffer.ravel()[self.offset :]
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(flat, self.shape, strides, writeable=False)
