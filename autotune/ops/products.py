"""These GEMMs store their second operand transposed, as a linear layer keeps its weight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autotune.errors import Error
from autotune.ops import arguments
from autotune.ops.epilogue import ACCUMULATORS, ChainLike, Fusable, checked
from autotune.ops.precision import TOLERANCES, checked_precision
from autotune.tensor import Array, Shape, Tensor


class ProductSizes(NamedTuple):
    batch: int
    m: int
    n: int
    k: int


@dataclass(frozen=True, repr=False)
class Product(Fusable):
    main_narrowable = ("data", "out")

    data: Shape
    weight: Shape
    dtype: str = "float32"
    precision: str | None = None

    def __post_init__(self) -> None:
        if self.data[-1] != self.weight[-1] or self.data[:-2] != self.weight[:-2]:
            expected = ", ".join(map(str, (*self.data[:-2], "N", self.data[-1])))
            raise Error(f"data {self.data} needs a weight ({expected}), not {self.weight}")

    @property
    def sizes(self) -> ProductSizes:
        *batch, m, k = self.data
        return ProductSizes(math.prod(batch), m, self.weight[-2], k)

    @property
    def dispatch_size(self) -> int:
        return self.sizes.m

    @property
    def main_inputs(self) -> dict[str, Tensor]:
        data = Tensor(self.data, self.stored_as("data", self.dtype))
        return {"data": data, "weight": Tensor(self.weight, self.dtype)}

    @property
    def output(self) -> Tensor:
        return Tensor((*self.data[:-1], self.sizes.n), self.stored(self.dtype))

    @property
    def accumulator(self) -> str:
        return ACCUMULATORS[self.dtype]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.sizes)

    @property
    def tolerance(self) -> float:
        return max(super().tolerance, TOLERANCES[self.precision or "exact"])

    def main_reference(self, *arrays: Array) -> Array:
        result: Array = arrays[0] @ arrays[1].mT
        return result


class Dense(Product):
    op = "dense"
    spelled_out = ("bias", "activation", "dtype")


class BatchMatmul(Product):
    op = "batch_matmul"
    spelled_out = ("dtype",)


def dense(
    data: Sequence[int],
    weight: Sequence[int],
    *,
    bias: bool = False,
    activation: str | None = None,
    epilogue: ChainLike = (),
    dtype: str = "float32",
    precision: str | None = None,
) -> Dense:
    """Multiply `data` (M, K) by the transpose of `weight` (N, K). The sums of int8 are int32."""
    return Dense(
        arguments.shape("data", data, "M, K"),
        arguments.shape("weight", weight, "N, K"),
        dtype := arguments.dtype(dtype, (*arguments.FACTORS, "int8")),
        checked_precision(precision, dtype),
        **checked(bias, activation, epilogue, dtype),
    )


def batch_matmul(
    data: Sequence[int],
    weight: Sequence[int],
    *,
    epilogue: ChainLike = (),
    dtype: str = "float32",
    precision: str | None = None,
) -> BatchMatmul:
    """Multiply each matrix of `data` (B, M, K) by its own in `weight` (B, N, K), transposed."""
    return BatchMatmul(
        arguments.shape("data", data, "B, M, K"),
        arguments.shape("weight", weight, "B, N, K"),
        dtype := arguments.dtype(dtype, arguments.FACTORS),
        checked_precision(precision, dtype),
        **checked(epilogue=epilogue),
    )
