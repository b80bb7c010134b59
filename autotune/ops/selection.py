"""This module describes the choice of the k largest or smallest elements of each row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from autotune.errors import Error
from autotune.extent import is_at_least
from autotune.ops import arguments
from autotune.ops.workload import Workload
from autotune.tensor import Array, Shape, Tensor


@dataclass(frozen=True, repr=False)
class TopK(Workload):
    """The output has the indices of each row's best `k`, and the best comes first.

    NaN is larger than any number, and of equal elements the earlier is better.
    """

    op = "top_k"

    data: Shape
    k: int
    largest: bool = True
    dtype: str = "float32"

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {"data": Tensor(self.data, self.dtype)}

    @property
    def output(self) -> Tensor:
        return Tensor((self.data[0], self.k), "int64")

    @property
    def key_dtype(self) -> str:
        """Kernels compare whole numbers of this type, which are in the elements' order."""
        return "int64" if self.dtype == "int64" else "int32"

    @property
    def flops(self) -> int:
        return self.inputs["data"].size

    def canonical(self) -> Self:
        return replace(self, largest=True)

    def reference(self, *arrays: Array) -> Array:
        if not self.largest:
            return np.argsort(arrays[0], kind="stable")[:, : self.k]
        # Negating the data would leave NaN last, so the mirrored row is sorted and read backwards.
        mirrored = np.argsort(arrays[0][:, ::-1], kind="stable")
        return self.data[1] - 1 - mirrored[:, ::-1][:, : self.k]


def top_k(data: Sequence[int], k: int, *, largest: bool = True, dtype: str = "float32") -> TopK:
    shape, k = arguments.shape("data", data, "rows, length"), arguments.integer("k", k, minimum=1)
    if is_at_least(k, shape[1] + 1):
        raise Error(f"k is {k}, but there are only {shape[1]} to choose from")
    dtype = arguments.dtype(dtype, ("float32", "int32", "int64"))
    return TopK(shape, k, arguments.flag("largest", largest), dtype)
