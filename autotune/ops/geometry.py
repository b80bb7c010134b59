"""A geometry describes a convolution of any rank, direction and layout in three dimensions."""

import math
from typing import NamedTuple

import numpy as np

from autotune.tensor import Array, Shape


class Dimension(NamedTuple):
    """Tap t joins output i to input i × stride + t × dilation - before; transposed, the reverse."""

    inputs: int = 1
    outputs: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def reach(self) -> int:
        """The windows of a forward convolution span this many inputs, padding included."""
        return (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def joined(self, tap: int, is_transposed: bool) -> tuple[slice, slice]:
        """Return the slices of the inputs and of the outputs that a tap joins."""
        dense, sparse = (
            (self.inputs, self.outputs) if is_transposed else (self.outputs, self.inputs)
        )
        shift = tap * self.dilation - self.before
        first = max(-(shift // self.stride), 0)
        count = max(min(-((shift - sparse) // self.stride), dense) - first, 0)
        start = first * self.stride + shift
        pair = slice(first, first + count), slice(start, start + count * self.stride, self.stride)
        return pair if is_transposed else pair[::-1]


class Strides(NamedTuple):
    """These are an image's strides, in elements. Its pixels are numbered in row-major order."""

    image: int
    channel: int
    pixel: int


class WeightStrides(NamedTuple):
    group: int
    filter: int
    channel: int
    tap: int


class Geometry(NamedTuple):
    batch: int
    groups: int
    channels: int  # of one group, as are the filters
    filters: int
    dimensions: tuple[Dimension, ...]  # depth, height and width
    is_channels_last: bool = False
    is_transposed: bool = False
    has_filters_last: bool = False  # the weight is (taps, channels, filters)

    @property
    def taps(self) -> int:
        return math.prod(each.taps for each in self.dimensions)

    @property
    def input_pixels(self) -> int:
        return math.prod(each.inputs for each in self.dimensions)

    @property
    def output_pixels(self) -> int:
        return math.prod(each.outputs for each in self.dimensions)

    @property
    def flops(self) -> int:
        pixels = self.input_pixels if self.is_transposed else self.output_pixels
        return 2 * self.batch * self.groups * self.channels * self.filters * self.taps * pixels

    @property
    def data_strides(self) -> Strides:
        return self._strides(self.groups * self.channels, self.input_pixels)

    @property
    def out_strides(self) -> Strides:
        return self._strides(self.groups * self.filters, self.output_pixels)

    @property
    def weight_strides(self) -> WeightStrides:
        channels, filters, taps = self.channels, self.filters, self.taps
        if self.has_filters_last:
            return WeightStrides(
                filters, 1, self.groups * filters, self.groups * filters * channels
            )
        if self.is_transposed:
            return WeightStrides(channels * filters * taps, taps, filters * taps, 1)
        return WeightStrides(channels * filters * taps, channels * taps, taps, 1)

    def pointwise(self, pixels: int, channels: int, filters: int) -> "Geometry":
        """Return the geometry of a plain GEMM with the same batch, groups and layout."""
        dimensions = Dimension(), Dimension(), Dimension(pixels, pixels)
        sizes = self.batch, self.groups, channels, filters
        return Geometry(*sizes, dimensions, self.is_channels_last)

    def output_shape(self, rank: int) -> Shape:
        sizes = [each.outputs for each in self.dimensions[-rank:]]
        sizes.insert(rank if self.is_channels_last else 0, self.groups * self.filters)
        return self.batch, *sizes

    def convolved(self, data: Array, weight: Array) -> Array:
        """Compute the convolution with NumPy. The result is flat."""
        inputs, outputs, *_ = zip(*self.dimensions, strict=True)
        image = np.moveaxis(data, -1, 1) if self.is_channels_last else data
        outer = self.batch, self.groups
        image = np.ascontiguousarray(image).reshape(*outer, self.channels, *inputs)
        out = np.zeros((*outer, self.filters, *outputs))
        taps = np.ndindex(*(each.taps for each in self.dimensions))
        for tap, matrices in zip(taps, self._matrices(weight), strict=True):
            pairs = map(Dimension.joined, self.dimensions, tap, [self.is_transposed] * 3)
            read, written = zip(*pairs, strict=True)
            if self.is_transposed:  # This is a GEMM and then col2im.
                columns = matrices @ image.reshape(*outer, self.channels, -1)
                out[..., *written] += columns.reshape(*outer, -1, *inputs)[..., *read]
            else:  # This is im2col and then a GEMM.
                columns = np.zeros((*outer, self.channels, *outputs))
                columns[..., *written] = image[..., *read]
                out += (matrices @ columns.reshape(*outer, self.channels, -1)).reshape(out.shape)
        return (out.transpose(0, 3, 4, 5, 1, 2) if self.is_channels_last else out).ravel()

    def _matrices(self, weight: Array) -> Array:
        """Return the weight with the axes (tap, group, filter, channel)."""
        shape, (*others, tap) = (self.groups, self.filters, self.channels), self.weight_strides
        strides = np.multiply((tap, *others), weight.itemsize)
        return np.lib.stride_tricks.as_strided(weight.ravel(), (self.taps, *shape), strides).copy()

    def _strides(self, channels: int, pixels: int) -> Strides:
        return Strides(
            channels * pixels, *((1, channels) if self.is_channels_last else (pixels, 1))
        )
