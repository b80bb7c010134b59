"""This module describes layer normalisation, whose scale and bias are an epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from autotune.errors import Error
from autotune.ops import arguments
from autotune.ops.epilogue import ChainLike, Fusable, checked, is_number
from autotune.tensor import Array, Shape, Tensor


@dataclass(frozen=True, repr=False)
class LayerNorm(Fusable):
    """This gives each row a mean of 0 and a variance of 1. Unless `centred`, it is an RMS norm."""

    op = "layer_norm"
    main_narrowable = ("data", "out")

    data: Shape
    epsilon: float = 1e-5
    dtype: str = "float32"
    centred: bool = True

    @property
    def main_inputs(self) -> dict[str, Tensor]:
        return {"data": Tensor(self.data, self.stored_as("data", self.dtype))}

    @property
    def output(self) -> Tensor:
        return Tensor(self.data, self.stored(self.dtype))

    @property
    def flops(self) -> int:
        return (3 + 2 * self.centred) * self.output.size  # square, sum, scale; sum, difference

    def canonical(self) -> Self:
        return replace(self.without_epilogue(), epsilon=LayerNorm.epsilon)

    def main_reference(self, *arrays: Array) -> Array:
        x = arrays[0] - arrays[0].mean(axis=1, keepdims=True) if self.centred else arrays[0]
        return np.asarray(x / np.sqrt((x * x).mean(axis=1, keepdims=True) + self.epsilon))


def layer_norm(
    data: Sequence[int],
    *,
    epsilon: float = 1e-5,
    epilogue: ChainLike = (),
    dtype: str = "float32",
    centred: bool = True,
) -> LayerNorm:
    if not is_number(epsilon):
        raise Error(f"epsilon takes a finite number, not {epsilon!r}")
    shape = arguments.shape("data", data, "rows, length")
    dtype, centred = arguments.dtype(dtype), arguments.flag("centred", centred)
    return LayerNorm(shape, float(epsilon), dtype, centred, **checked(epilogue=epilogue))
