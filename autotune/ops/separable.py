"""A separable convolution fuses a depthwise one with the 1×1 one after it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from autotune.errors import Error
from autotune.ops import arguments
from autotune.ops.convolution import Conv2d, Sizes, conv2d
from autotune.ops.epilogue import Chain, ChainLike, Fusable, checked
from autotune.tensor import Array, Shape, Tensor


@dataclass(frozen=True, repr=False)
class SeparableConv2d(Fusable):
    """It is NHWC and float32. The depthwise half has a bias, and then the links of `between`."""

    op = "separable_conv2d"
    main_narrowable = ("data", "out")

    data: Shape
    taps: Shape
    filters: int
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0, 0, 0)
    dilation: tuple[int, ...] = (1, 1)
    between: Chain = ()

    @cached_property
    def depthwise(self) -> Conv2d:
        channels = self.data[-1]
        steps = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        weight, fused = (*self.taps, 1, channels), (True, None, self.between)
        return Conv2d.validated(self.data, weight, steps, channels, "NHWC", "float32", fused=fused)

    @property
    def main_inputs(self) -> dict[str, Tensor]:
        data, weight, bias = self.depthwise.inputs.values()
        data = data._replace(dtype=self.stored_as("data", "float32"))
        pointwise = Tensor((self.filters, self.data[-1]), "float32")
        return {"data": data, "weight": pointwise, "taps": weight, "offsets": bias}

    @property
    def output(self) -> Tensor:
        return Tensor((*self.depthwise.output.shape[:-1], self.filters), self.stored("float32"))

    @property
    def flops(self) -> int:
        return self.depthwise.flops + 2 * self.output.size * self.data[-1]

    def main_reference(self, *arrays: Array) -> Array:
        data, weight, taps, offsets = arrays
        return self.depthwise.reference(data, taps, offsets) @ weight.T

    def without_epilogue(self) -> Self:
        return replace(super().without_epilogue(), between=())


def separable_conv2d(
    data: Sequence[int],
    taps: Sequence[int],
    filters: int,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    between: ChainLike = (),
    epilogue: ChainLike = (),
) -> SeparableConv2d:
    channels = arguments.shape("data", data, "N, H, W, C")[-1]
    first = conv2d(
        data,
        (*arguments.shape("taps", taps, "KH, KW"), 1, channels),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=channels,
        layout="NHWC",
        epilogue=between,
    )
    if first.operands:
        raise Error("the steps between the two convolutions take only numbers")
    return SeparableConv2d(
        first.data,
        first.weight[:2],
        arguments.integer("filters", filters, minimum=1),
        first.stride,
        first.padding,
        first.dilation,
        first.epilogue,
        **checked(epilogue=epilogue),
    )
