"""Softmax and reduce combine the values along axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from autotune.errors import Error
from autotune.ops import arguments
from autotune.ops.workload import Workload
from autotune.tensor import Array, Shape, Tensor

REDUCERS = ("sum", "mean", "prod", "max", "min", "argmax", "argmin")


class AxisSizes(NamedTuple):
    """An array is seen as three axes, of which the middle one is combined."""

    outer: int
    length: int
    inner: int


class AxisRun(NamedTuple):
    """A run merges neighbouring axes that are all reduced or all kept."""

    length: int
    stride: int
    reduced: bool


@dataclass(frozen=True, repr=False)
class Softmax(Workload):
    op = "softmax"
    spelled_out = ("axis", "log", "dtype")

    data: Shape
    axis: int = -1  # always negative, so that the last axis has one name
    log: bool = False
    dtype: str = "float32"

    @property
    def sizes(self) -> AxisSizes:
        outer, from_axis = math.prod(self.data[: self.axis]), self.data[self.axis :]
        return AxisSizes(outer, from_axis[0], math.prod(from_axis[1:]))

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {"data": self.output}

    @property
    def output(self) -> Tensor:
        return Tensor(self.data, self.dtype)

    @property
    def flops(self) -> int:
        return 5 * self.output.size  # maximum, difference, exponential, sum, scale

    def reference(self, *arrays: Array) -> Array:
        with np.errstate(invalid="ignore"):
            shifted = arrays[0] - arrays[0].max(self.axis, keepdims=True).astype(np.float64)
        total = np.exp(shifted).sum(self.axis, keepdims=True)
        result: Array = shifted - np.log(total) if self.log else np.exp(shifted) / total
        return result


@dataclass(frozen=True, repr=False)
class Reduce(Workload):
    op = "reduce"
    spelled_out = ("reducer", "axis", "keepdims", "dtype")

    data: Shape
    reducer: str = field(default="sum", metadata={"keyword": "op"})
    axis: tuple[int, ...] | None = None  # ascending and not negative; None is all of them
    keepdims: bool = False
    dtype: str = "float32"

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(len(self.data))) if self.axis is None else self.axis

    @property
    def length(self) -> int:
        """This many values go into one result."""
        return math.prod(self.data[axis] for axis in self.axes)

    @property
    def runs(self) -> list[AxisRun]:
        """Return the data's axes, outermost first, merged so that kept and reduced alternate."""
        runs: list[AxisRun] = []
        for axis, length in enumerate(self.data):
            if length != 1:
                reduced = axis in self.axes
                if runs and runs[-1].reduced == reduced:
                    length *= runs.pop().length
                runs.append(AxisRun(length, math.prod(self.data[axis + 1 :]), reduced))
        return runs

    @property
    def finds_index(self) -> bool:
        return self.reducer.startswith("arg")

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {"data": Tensor(self.data, self.dtype)}

    @property
    def output(self) -> Tensor:
        shape = tuple(
            1 if axis in self.axes else length
            for axis, length in enumerate(self.data)
            if self.keepdims or axis not in self.axes
        )
        if self.finds_index:
            return Tensor(shape, "int64")
        is_fraction = (self.reducer, self.dtype) == ("mean", "int32")
        return Tensor(shape, "float32" if is_fraction else self.dtype)

    @property
    def flops(self) -> int:
        return math.prod(self.data)

    def canonical(self) -> Self:
        return replace(self, keepdims=False)

    def reference(self, *arrays: Array) -> Array:
        reduced_last = np.moveaxis(arrays[0], self.axes, range(-len(self.axes), 0))
        rows = reduced_last.reshape(-1, self.length)
        options = {}
        if self.reducer in ("sum", "mean", "prod"):
            options["dtype"] = "int32" if self.output.dtype == "int32" else "float64"
        with np.errstate(invalid="ignore", over="ignore"):
            result: Array = getattr(np, self.reducer)(rows, axis=1, **options)
        return result.reshape(self.output.shape)

    def make_inputs(self, random: np.random.Generator) -> list[Array]:
        """Return random values whose result neither cancels to nothing nor overflows."""
        [data] = super().make_inputs(random)
        if self.dtype == "int32":
            return [data | 1 if self.reducer == "prod" else data]
        if self.reducer == "prod":
            scaled = random.random(self.data, np.float32) < 1000 / self.length
            return [np.copysign(np.exp(scaled * data / 32), data).astype(self.dtype)]
        return [data + 4 / math.sqrt(self.length)]


def softmax(
    data: Sequence[int], *, axis: int = -1, log: bool = False, dtype: str = "float32"
) -> Softmax:
    """Take the softmax along one axis, or with `log` its logarithm."""
    shape = arguments.shape("data", data)
    position = arguments.axis(arguments.integer("axis", axis), shape)
    return Softmax(shape, position - len(shape), arguments.flag("log", log), arguments.dtype(dtype))


def reduce(
    data: Sequence[int],
    *,
    op: str = "sum",
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    dtype: str = "float32",
) -> Reduce:
    """Take the sum, mean, prod, max, min, argmax or argmin over some axes, by default all.

    An index counts through the reduced axes in row-major order, and is int64.
    """
    shape = arguments.shape("data", data)
    if not shape:
        raise Error("data needs at least one axis")
    given = range(len(shape)) if axis is None else arguments.integers("axis", axis)
    axes = tuple(sorted(arguments.axis(each, shape) for each in given))
    if not axes or len(set(axes)) != len(axes):
        raise Error(f"axis must name at least one axis and none twice, not {axis!r}")
    return Reduce(
        shape,
        arguments.one_of("op", op, REDUCERS),
        None if len(axes) == len(shape) else axes,
        arguments.flag("keepdims", keepdims),
        arguments.dtype(dtype, (*arguments.FLOATS, "int32")),
    )
