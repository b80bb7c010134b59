"""This dense layer has floats for data, and a weight of a few bits that its kernels widen."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autotune.ops import arguments
from autotune.ops.epilogue import ChainLike, checked
from autotune.ops.precision import checked_precision
from autotune.ops.products import Product
from autotune.ops.quantization import Quantization, checked_quantization
from autotune.tensor import Array, Tensor


@dataclass(frozen=True, repr=False)
class QuantizedDense(Product):
    """The field `weight` is the (N, K) that the packed input of that name stands for."""

    op = "quantized_dense"

    quantization: Quantization = field(kw_only=True)

    @property
    def main_inputs(self) -> dict[str, Tensor]:
        return super().main_inputs | {"weight": self.quantization.tensor(self.weight)}

    def main_reference(self, *arrays: Array) -> Array:
        return super().main_reference(arrays[0], self.quantization.widened(arrays[1], self.weight))

    def make_inputs(self, random: np.random.Generator) -> list[Array]:
        data, _, *operands = super().make_inputs(random)
        return [data, self.quantization.random(self.weight, random), *operands]


def quantized_dense(
    data: Sequence[int],
    weight: Sequence[int],
    quantization: Sequence[Any],
    *,
    bias: bool = False,
    activation: str | None = None,
    epilogue: ChainLike = (),
    dtype: str = "float32",
    precision: str | None = None,
) -> QuantizedDense:
    """Multiply `data` (M, K) by the transpose of `weight` (N, K), which is given packed."""
    return QuantizedDense(
        arguments.shape("data", data, "M, K"),
        arguments.shape("weight", weight, "N, K"),
        dtype := arguments.dtype(dtype, arguments.FACTORS),
        checked_precision(precision, dtype),
        quantization=checked_quantization(quantization),
        **checked(bias, activation, epilogue, dtype),
    )
