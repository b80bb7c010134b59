"""This GEMM reads its second operand as it lies in `x @ weight`, so that nothing is transposed."""

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.errors import Error
from autotune.ops import arguments
from autotune.ops.epilogue import ChainLike, Fusable, checked
from autotune.tensor import Array, Shape, Tensor


@dataclass(frozen=True, repr=False)
class Matmul(Fusable):
    op = "matmul"

    data: Shape
    weight: Shape

    def __post_init__(self) -> None:
        if self.data[1] != self.weight[0]:
            raise Error(f"data {self.data} needs a weight ({self.data[1]}, N), not {self.weight}")

    @property
    def main_inputs(self) -> dict[str, Tensor]:
        return {"data": Tensor(self.data, "float32"), "weight": Tensor(self.weight, "float32")}

    @property
    def output(self) -> Tensor:
        return Tensor((self.data[0], self.weight[1]), "float32")

    @property
    def flops(self) -> int:
        return 2 * self.output.size * self.data[1]

    def main_reference(self, *arrays: Array) -> Array:
        result: Array = arrays[0] @ arrays[1]
        return result


def matmul(
    data: Sequence[int],
    weight: Sequence[int],
    *,
    bias: bool = False,
    activation: str | None = None,
    epilogue: ChainLike = (),
) -> Matmul:
    """Multiply `data` (M, K) by `weight` (K, N), in float32."""
    return Matmul(
        arguments.shape("data", data, "M, K"),
        arguments.shape("weight", weight, "K, N"),
        **checked(bias, activation, epilogue),
    )
