"""In a deformable convolution, each tap samples the image where an offset has moved it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autotune.errors import Error
from autotune.ops import arguments
from autotune.ops.convolution import Conv2d, Sizes, shortest
from autotune.ops.epilogue import ChainLike, Fusable, checked
from autotune.ops.geometry import Geometry
from autotune.tensor import Array, Shape, Tensor


@dataclass(frozen=True, repr=False)
class DeformableConv2d(Fusable):
    op = "deformable_conv2d"
    precision = None  # It has no template for tensor cores.

    data: Shape
    offset: Shape
    weight: Shape
    mask: bool = False
    stride: tuple[int, ...] = (1,)
    padding: tuple[int, ...] = (0,)
    dilation: tuple[int, ...] = (1,)
    groups: int = 1
    dtype: str = "float32"

    @cached_property
    def undeformed(self) -> Conv2d:
        steps = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return Conv2d.validated(self.data, self.weight, steps, self.groups, "NCHW", self.dtype)

    @property
    def geometry(self) -> Geometry:
        return self.undeformed.geometry

    @property
    def offset_groups(self) -> int:
        return self.offset[1] // (2 * self.geometry.taps)

    @property
    def channel_axis(self) -> int:
        return -3

    @property
    def main_inputs(self) -> dict[str, Tensor]:
        shapes = {"data": self.data, "offset": self.offset, "weight": self.weight}
        if self.mask:
            shapes["mask"] = (self.offset[0], self.offset[1] // 2, *self.offset[2:])
        return {name: Tensor(shape, self.dtype) for name, shape in shapes.items()}

    @property
    def output(self) -> Tensor:
        return self.undeformed.output

    @property
    def flops(self) -> int:
        """Only the GEMM is counted, and not the sampling."""
        return self.geometry.flops

    def main_reference(self, *arrays: Array) -> Array:
        (data, offset, weight, *mask), g = arrays, self.geometry
        _, down, across = g.dimensions
        by_tap = (g.batch, self.offset_groups, down.taps, across.taps, -1, g.output_pixels)
        images = data.reshape(g.batch, self.offset_groups, -1, down.inputs, across.inputs)
        out = np.zeros((g.batch, g.groups, g.filters, g.output_pixels))
        rows, columns = np.divmod(np.arange(g.output_pixels), across.outputs)
        for i, j in np.ndindex(down.taps, across.taps):
            y = rows * down.stride + i * down.dilation - down.before
            x = columns * across.stride + j * across.dilation - across.before
            moves = offset.reshape(by_tap)[:, :, i, j]
            samples = _sampled(images, y + moves[:, :, :1], x + moves[:, :, 1:])
            samples *= mask[0].reshape(by_tap)[:, :, i, j] if mask else 1
            filters = np.ascontiguousarray(weight[..., i, j]).reshape(g.groups, g.filters, -1)
            out += filters @ samples.reshape(g.batch, g.groups, g.channels, -1)
        return out.reshape(self.output.shape)


def _sampled(images: Array, y: Array, x: Array) -> Array:
    """Sample bilinearly, with zeros around the image. A position that is NaN gives NaN."""
    *outer, height, width = images.shape
    padded = np.pad(images, [(0, 0)] * 3 + [(1, 2)] * 2).reshape(*outer, -1)
    is_outside = (y <= -1) | (y >= height) | (x <= -1) | (x >= width)
    y, x = np.where(is_outside, height, y), np.where(is_outside, width, x)
    top, left = np.floor(np.nan_to_num(y)), np.floor(np.nan_to_num(x))
    corner = ((top + 1) * (width + 3) + left + 1).astype(np.int64)
    result = np.zeros((*outer, y.shape[-1]))
    for i, j in np.ndindex(2, 2):
        share = (1 - abs(y - top - i)) * (1 - abs(x - left - j))
        result += share * np.take_along_axis(padded, corner + i * (width + 3) + j, axis=-1)
    return result


def deformable_conv2d(
    data: Sequence[int],
    offset: Sequence[int],
    weight: Sequence[int],
    *,
    mask: bool = False,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    bias: bool = False,
    activation: str | None = None,
    epilogue: ChainLike = (),
    dtype: str = "float32",
) -> DeformableConv2d:
    """Convolve `data` (N, C, H, W) with `weight` (F, C/groups, KH, KW), as torchvision does.

    `offset` is (N, G × KH × KW × 2, OH, OW): down and across, for each tap of each of G groups of
    channels. With `mask`, an array (N, G × KH × KW, OH, OW) follows the weight and scales the taps.
    """
    steps = {"stride": stride, "padding": padding, "dilation": dilation}
    dtype = arguments.dtype(dtype, arguments.FACTORS)
    plain = Conv2d.validated(data, weight, steps, groups, "NCHW", dtype)
    workload = DeformableConv2d(
        plain.data,
        offset := arguments.shape("offset", offset, "N, G × KH × KW × 2, OH, OW"),
        plain.weight,
        arguments.flag("mask", mask),
        shortest(plain.stride, rank=2),
        shortest(plain.padding, rank=2),
        shortest(plain.dilation, rank=2),
        plain.groups,
        plain.dtype,
        **checked(bias, activation, epilogue),
    )
    (batch, _, rows, columns), pairs = plain.output.shape, 2 * plain.geometry.taps
    if offset != (batch, workload.offset_groups * pairs, rows, columns):
        raise Error(
            f"offset needs the shape ({batch}, G × {pairs}, {rows}, {columns}), not {offset}"
        )
    if plain.data[1] % workload.offset_groups:
        raise Error(
            f"offset {offset} has {workload.offset_groups} groups, "
            f"which do not divide the data's {plain.data[1]} channels"
        )
    return workload
