"""This module describes two-dimensional convolution."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from autotune.errors import Error
from autotune.ops import arguments
from autotune.ops.epilogue import ACCUMULATORS, ChainLike, Fusable, checked
from autotune.ops.geometry import Dimension, Geometry
from autotune.tensor import Array, Shape, Tensor

PRECISIONS = ("exact", "tf32")


class ConvSizes(NamedTuple):
    """These are a convolution's extents, whatever its layout."""

    batch: int
    channels: int
    height: int
    width: int
    filters: int
    kernel_height: int
    kernel_width: int
    out_height: int
    out_width: int


@dataclass(frozen=True, repr=False)
class Conv2d(Fusable):
    op = "conv2d"
    spelled_out = (
        "bias",
        "activation",
        "stride",
        "padding",
        "dilation",
        "groups",
        "layout",
        "dtype",
    )

    data: Shape
    weight: Shape
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0, 0, 0)  # top, left, bottom, right
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1
    layout: str = "NCHW"
    dtype: str = "float32"
    precision: str | None = None

    @cached_property
    def sizes(self) -> ConvSizes:
        if self.layout == "NCHW":
            (batch, channels, height, width), (filters, _, rows, columns) = self.data, self.weight
        else:
            (batch, height, width, channels), (rows, columns, _, filters) = self.data, self.weight
        top, left, bottom, right = self.padding
        spare_rows = top + height + bottom - (rows - 1) * self.dilation[0] - 1
        spare_columns = left + width + right - (columns - 1) * self.dilation[1] - 1
        out = spare_rows // self.stride[0] + 1, spare_columns // self.stride[1] + 1
        return ConvSizes(batch, channels, height, width, filters, rows, columns, *out)

    @cached_property
    def geometry(self) -> Geometry:
        s, is_last = self.sizes, self.layout == "NHWC"
        sizes = (s.height, s.width), (s.out_height, s.out_width), (s.kernel_height, s.kernel_width)
        down, across = map(Dimension, *sizes, self.stride, self.dilation, self.padding[:2])
        counts = s.batch, self.groups, self.group_channels, s.filters // self.groups
        return Geometry(*counts, (Dimension(), down, across), is_last, has_filters_last=is_last)

    @property
    def group_channels(self) -> int:
        """One filter reads this many input channels."""
        return self.weight[1 if self.layout == "NCHW" else 2]

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.group_channels == 1

    @property
    def channel_axis(self) -> int:
        return -3 if self.layout == "NCHW" else -1

    @property
    def main_inputs(self) -> dict[str, Tensor]:
        return {"data": Tensor(self.data, self.dtype), "weight": Tensor(self.weight, self.dtype)}

    @property
    def output(self) -> Tensor:
        s, dtype = self.sizes, self.stored(self.dtype)
        if self.layout == "NCHW":
            return Tensor((s.batch, s.filters, s.out_height, s.out_width), dtype)
        return Tensor((s.batch, s.out_height, s.out_width, s.filters), dtype)

    @property
    def accumulator(self) -> str:
        return ACCUMULATORS[self.dtype]

    @property
    def flops(self) -> int:
        taps = self.sizes.kernel_height * self.sizes.kernel_width
        return 2 * self.output.size * self.group_channels * taps

    @property
    def tolerance(self) -> float:
        return 1e-2 if self.precision == "tf32" else super().tolerance

    @property
    def former_keys(self) -> list[str]:
        """An exact convolution also uses the plain one's records, where their templates apply."""
        return [replace(self, precision=None).key] if self.precision == "exact" else []

    def main_reference(self, *arrays: Array) -> Array:
        data, weight = arrays
        if self.layout == "NHWC":
            data, weight = data.transpose(0, 3, 1, 2), weight.transpose(3, 2, 0, 1)
        s, (top, left, bottom, right) = self.sizes, self.padding
        padded = np.pad(data, [(0, 0), (0, 0), (top, bottom), (left, right)])
        result = np.zeros((s.batch, s.filters, s.out_height, s.out_width))
        for row, column in np.ndindex(s.kernel_height, s.kernel_width):
            shifted = padded[..., row * self.dilation[0] :, column * self.dilation[1] :]
            under_tap = shifted[..., :: self.stride[0], :: self.stride[1]]
            pixels = under_tap[..., : s.out_height, : s.out_width]
            pixels = pixels.reshape(s.batch, self.groups, self.group_channels, -1)
            taps = weight[..., row, column].reshape(self.groups, -1, self.group_channels)
            result += (np.ascontiguousarray(taps) @ pixels).reshape(result.shape)
        return result if self.layout == "NCHW" else result.transpose(0, 2, 3, 1)


def conv2d(
    data: Sequence[int],
    weight: Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    layout: str = "NCHW",
    bias: bool = False,
    activation: str | None = None,
    epilogue: ChainLike = (),
    dtype: str = "float32",
    precision: str | None = None,
) -> Conv2d:
    """Convolve `data` (N, C, H, W) with `weight` (F, C/groups, KH, KW).

    With layout "NHWC" they are (N, H, W, C) and (KH, KW, C/groups, F).
    `padding` is n, (h, w) or (top, left, bottom, right). The sums of int8 are int32.
    With `precision="exact"` an output depends on its own window alone: Winograd is ruled out.
    """
    nchw = arguments.one_of("layout", layout, ["NCHW", "NHWC"]) == "NCHW"
    workload = Conv2d(
        arguments.shape("data", data, ", ".join(layout)),
        arguments.shape("weight", weight, "F, C/groups, KH, KW" if nchw else "KH, KW, C/groups, F"),
        _repeated("stride", stride, count=2, minimum=1),
        _repeated("padding", padding, count=4, minimum=0),
        _repeated("dilation", dilation, count=2, minimum=1),
        arguments.integer("groups", groups, minimum=1),
        layout,
        dtype := arguments.dtype(dtype, (*arguments.FACTORS, "int8")),
        arguments.precision(precision, dtype, PRECISIONS),
        **checked(bias, activation, epilogue, dtype),
    )
    s = workload.sizes
    if workload.group_channels * workload.groups != s.channels:
        raise Error(
            f"data has {s.channels} channels, but weight {workload.weight} with groups={groups} "
            f"takes {workload.group_channels * workload.groups}"
        )
    if s.filters % workload.groups:
        raise Error(f"{s.filters} filters do not divide into {groups} groups")
    if s.out_height < 1 or s.out_width < 1:
        raise Error(
            f"a {s.kernel_height}×{s.kernel_width} kernel with dilation {workload.dilation} does "
            f"not fit a {s.height}×{s.width} image with padding {workload.padding}"
        )
    return workload


LARGEST_STEP = 16384  # keeps a padded coordinate far inside 32 bits


def _repeated(name: str, given: Any, count: int, minimum: int) -> tuple[int, ...]:
    values = arguments.integers(name, given, minimum)
    if len(values) not in (1, 2, count):
        raise Error(f"{name} takes {'1, 2 or 4' if count == 4 else '1 or 2'} numbers, not {values}")
    if max(values) > LARGEST_STEP:
        raise Error(f"{name} can be at most {LARGEST_STEP}, not {max(values)}")
    return values * (count // len(values))
