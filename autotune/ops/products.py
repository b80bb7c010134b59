"""Matrix products. The second operand is stored transposed, as a linear layer keeps it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from autotune.errors import Error
from autotune.ops import arguments
from autotune.ops.workload import Fusable
from autotune.tensor import Array, Shape, Tensor


class ProductSizes(NamedTuple):
    batch: int
    rows: int  # M
    columns: int  # N
    depth: int  # K


@dataclass(frozen=True, repr=False)
class Product(Fusable):
    data: Shape
    weight: Shape
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if self.data[-1] != self.weight[-1] or self.data[:-2] != self.weight[:-2]:
            expected = ", ".join(map(str, (*self.data[:-2], "N", self.data[-1])))
            raise Error(f"data {self.data} needs a weight ({expected}), not {self.weight}")

    @property
    def sizes(self) -> ProductSizes:
        *batch, rows, depth = self.data
        return ProductSizes(math.prod(batch), rows, self.weight[-2], depth)

    @property
    def inputs(self) -> dict[str, Tensor]:
        shapes = {"data": self.data, "weight": self.weight}
        if self.bias:
            shapes["bias"] = (self.sizes.columns,)
        return {name: Tensor(shape, self.dtype) for name, shape in shapes.items()}

    @property
    def output(self) -> Tensor:
        return Tensor((*self.data[:-1], self.sizes.columns), self.dtype)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.sizes)

    def reference(self, *arrays: Array) -> Array:
        data, weight, *bias = (array.astype(np.float64) for array in arrays)
        result = data @ weight.mT
        return self._activated(result + bias[0] if bias else result)


class Dense(Product):
    op = "dense"


class BatchMatmul(Product):
    op = "batch_matmul"

    def to_json(self) -> dict[str, Any]:
        described = super().to_json()
        del described["bias"], described["activation"]  # `batch_matmul` takes neither
        return described


def dense(
    data: Sequence[int],
    weight: Sequence[int],
    *,
    bias: bool = False,
    activation: str | None = None,
    dtype: str = "float32",
) -> Dense:
    """`data` (M, K) times the transpose of `weight` (N, K)."""
    return Dense(
        arguments.shape("data", data, "M, K"),
        arguments.shape("weight", weight, "N, K"),
        arguments.dtype(dtype),
        bias=arguments.flag("bias", bias),
        activation=arguments.activation(activation),
    )


def batch_matmul(
    data: Sequence[int], weight: Sequence[int], *, dtype: str = "float32"
) -> BatchMatmul:
    """Each matrix of `data` (B, M, K) times the transpose of its own in `weight` (B, N, K)."""
    return BatchMatmul(
        arguments.shape("data", data, "B, M, K"),
        arguments.shape("weight", weight, "B, N, K"),
        arguments.dtype(dtype),
    )
