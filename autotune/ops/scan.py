"""A scan combines values along an axis in order. It serves where the axis has a symbolic length."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.errors import Error
from autotune.ops import arguments
from autotune.ops.workload import Workload
from autotune.tensor import Array, Shape, Tensor, is_float

_UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True, repr=False)
class Scan(Workload):
    """`data` is (outer, length, inner). The output has each partial result, or only the last.

    Each output is computed by itself, which suits the lengths of masks and token ids.
    """

    op = "scan"

    data: Shape
    reducer: str = "sum"
    keeps_steps: bool = True
    dtype: str = "int64"

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {"data": Tensor(self.data, self.dtype)}

    @property
    def output(self) -> Tensor:
        outer, length, inner = self.data
        return Tensor((outer, length if self.keeps_steps else 1, inner), self.dtype)

    @property
    def flops(self) -> int:
        return self.inputs["data"].size

    def reference(self, *arrays: Array) -> Array:
        dtype = np.float64 if self.output.is_float else self.dtype
        steps: Array = _UFUNCS[self.reducer].accumulate(arrays[0], axis=1, dtype=dtype)
        return steps if self.keeps_steps else steps[:, -1:]


def scan(
    data: Sequence[int], *, reducer: str = "sum", keeps_steps: bool = True, dtype: str = "int64"
) -> Scan:
    if is_float(dtype := arguments.dtype(dtype, arguments.MOVABLE)) and reducer != "sum":
        raise Error("a scan of floats can only add them")
    return Scan(
        arguments.shape("data", data, "outer, length, inner"),
        arguments.one_of("reducer", reducer, _UFUNCS),
        arguments.flag("keeps_steps", keeps_steps),
        dtype,
    )
