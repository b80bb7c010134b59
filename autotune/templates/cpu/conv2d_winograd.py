"""Winograd's 3×3 convolution on a CPU, at stride 1 or 2.

A task transforms a block of squares, multiplies them point by point and transforms them back, all
in its core's cache.
"""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from autotune.ops.convolution import Conv2d, conv2d
from autotune.ops.convolution_nd import Conv3d
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.core import Block, Blocked, F, Runs
from autotune.templates.cpu.sizes import evenly, pieces, up_to
from autotune.templates.template import ceil_div

_SIDES = (2, 4)  # of a square of outputs
_TRANSFORMS = 12  # what a point's transform costs, in multiplications, for each channel or filter
_FEWEST_SQUARES = 12  # with fewer, the product waits for the weights


class Winograd(Blocked[F]):
    @property
    @abstractmethod
    def conv(self) -> Conv2d: ...

    @property
    def slices(self) -> tuple[int, int]:
        """The depth of the data and of the output."""
        return 1, 1

    def applies(self) -> bool:
        conv, s = self.conv, self.conv.sizes
        plain = conv.stride in ((1, 1), (2, 2)) and conv.dilation == (1, 1) and conv.groups == 1
        is_served = plain and s.kernel_height == s.kernel_width == 3 and conv.precision != "exact"
        return super().applies() and is_served

    @property
    def n(self) -> int:
        return self.conv.sizes.filters

    @property
    def priority(self) -> int:
        return 20 if min(map(self._cost, _SIDES)) < self.conv.flops / 2 else 5

    def knobs(self) -> Space:
        rows, columns = self._squares(min(_SIDES))
        blocks = up_to(rows * columns, [8, 16, 32, 64, 128])
        return self.shared_knobs(
            rows * columns, self.conv.sizes.channels, side=_SIDES, block=blocks
        )

    def preferred(self) -> Config:
        return self.shared_preferences() | {"side": min(_SIDES, key=self._cost), "block": 32}

    def project(self, wanted: Mapping[str, Any]) -> Config:
        """The side that suits a large image can be several times slower on a small one."""
        config, cheapest = self.space.nearest(wanted), min(_SIDES, key=self._cost)
        if self._cost(config["side"]) > 1.5 * self._cost(cheapest):
            config["side"] = cheapest
        return super().project(config)

    def _squares(self, side: int) -> tuple[int, int]:
        s = self.conv.sizes
        return ceil_div(s.out_height, side), ceil_div(s.out_width, side)

    def _span(self, outputs: int) -> int:
        """The inputs that so many outputs read along an axis. A square has as many points."""
        return (outputs - 1) * self.conv.stride[0] + 3

    def _cost(self, side: int) -> int:
        """Roughly, in multiplications."""
        s, (rows, columns) = self.conv.sizes, self._squares(side)
        product = max(rows * columns, _FEWEST_SQUARES) * s.channels * s.filters
        transforms = rows * columns * _TRANSFORMS * (max(s.channels, self.lanes) + s.filters)
        return s.batch * self._span(side) ** 2 * (product + transforms)

    def plan(self, config: Config) -> Plan:
        s, lanes, tile, side = self.conv.sizes, self.lanes, self.tile(config), config["side"]
        rows, columns = self._squares(side)
        down, across = evenly(rows, config["block"] // columns), evenly(columns, config["block"])
        blocks = ceil_div(rows, down), ceil_div(columns, across)
        points, depth = self._span(side) ** 2, evenly(s.channels, config["depth"])
        # Odd strides, in vectors, spread over the cache's sets.
        square_step = ceil_div(s.channels, lanes)
        input_step, sum_step = (down * across * square_step) | 1, (down * across * tile.vectors) | 1
        pitch = (ceil_div(self._span(across * side), lanes) * lanes) | 1
        fresh = down * side * self.conv.stride[0] * s.width
        is_nchw = self.conv.layout == "NCHW"
        block = Block(
            counts=[height * across for height in pieces(rows, down)],
            k=points * s.channels,
            slabs=points * ceil_div(s.channels, depth),
            work=points * (input_step + sum_step) + self._span(down * side) * pitch,
            next_reads=Runs(s.channels, fresh, s.height * s.width)
            if is_nchw
            else Runs(1, fresh * s.channels),
        )
        variables = {
            **{"side": side, "down": down, "across": across, "blocks": blocks, "pitch": pitch},
            **{"square_step": square_step, "input_step": input_step, "sum_step": sum_step},
            **{"depth": depth, "advance": fresh, "conv": self.conv, "slices": self.slices},
        }
        tasks = s.batch * blocks[0] * blocks[1]
        return self.assemble(config, block, tasks, variables, packers=self.panels(tile))


class WinogradConv2d(Winograd[Conv2d]):
    name = "conv2d_winograd.cpu"
    computes = Conv2d
    file = "cpu/conv2d_winograd.cl.j2"

    @property
    def conv(self) -> Conv2d:
        return self.workload


class WinogradConv1d(Blocked[Conv2d]):
    """Along one axis, so a square is a run of four outputs."""

    name = "conv1d_winograd.cpu"
    computes = Conv2d
    file = "cpu/conv1d_winograd.cl.j2"

    def applies(self) -> bool:
        conv, s = self.workload, self.workload.sizes
        is_signal = s.height == s.out_height == s.kernel_height == 1 and not conv.padding[0]
        is_plain = conv.stride[1] <= 2 and conv.dilation[1] == conv.groups == 1
        is_served = is_signal and is_plain and s.kernel_width == 3 and conv.precision != "exact"
        return super().applies() and is_served

    @property
    def n(self) -> int:
        return self.workload.sizes.filters

    @property
    def runs(self) -> int:
        return ceil_div(self.workload.sizes.out_width, 4)

    @property
    def points(self) -> int:
        return 3 * self.workload.stride[1] + 3

    @property
    def priority(self) -> int:
        s = self.workload.sizes
        product = max(self.runs, _FEWEST_SQUARES) * s.channels * s.filters
        transforms = self.runs * _TRANSFORMS * (max(s.channels, self.lanes) + s.filters)
        return 20 if s.batch * self.points * (product + transforms) < self.workload.flops / 2 else 5

    def knobs(self) -> Space:
        blocks = up_to(self.runs, [12, 18, 24, 48, 96])
        return self.shared_knobs(self.runs, self.workload.sizes.channels, block=blocks)

    def preferred(self) -> Config:
        return self.shared_preferences() | {"block": 24}

    def plan(self, config: Config) -> Plan:
        conv, s, lanes, tile = self.workload, self.workload.sizes, self.lanes, self.tile(config)
        across, depth = evenly(self.runs, config["block"]), evenly(s.channels, config["depth"])
        square_step, fresh = ceil_div(s.channels, lanes) | 1, 4 * across * conv.stride[1]
        input_step, sum_step = (across * square_step) | 1, (across * tile.vectors) | 1
        pitch = ceil_div(fresh + 2, lanes) * lanes
        block = Block(
            counts=[across],
            k=self.points * s.channels,
            slabs=self.points * ceil_div(s.channels, depth),
            work=self.points * (input_step + sum_step) + pitch,
            next_reads=Runs(s.channels, fresh, s.width)
            if conv.layout == "NCHW"
            else Runs(1, fresh * s.channels),
        )
        variables = {
            **{"conv": conv, "slices": (1, 1), "side": 4, "across": across, "pitch": pitch},
            **{"square_step": square_step, "input_step": input_step, "sum_step": sum_step},
            **{"depth": depth, "blocks": ceil_div(self.runs, across)},
        }
        tasks = s.batch * ceil_div(self.runs, across)
        return self.assemble(config, block, tasks, variables, packers=self.panels(tile))


class WinogradConv3d(Winograd[Conv3d]):
    """Each slice of the output is an image, whose channels are those of all the slices it reads."""

    name = "conv3d_winograd.cpu"
    computes = Conv3d
    file = "cpu/conv3d_winograd.cl.j2"

    def applies(self) -> bool:
        g, (z, *_) = self.workload.geometry, self.workload.geometry.dimensions
        reads_data = z.before < z.taps and (z.outputs - 1) * z.stride - z.before < z.inputs
        is_plain = g.groups == z.dilation == 1 and g.channels % self.lanes == 0
        return is_plain and reads_data and super().applies()

    @property
    def slices(self) -> tuple[int, int]:
        return self.workload.geometry.dimensions[0][:2]

    @cached_property
    def conv(self) -> Conv2d:
        g, (z, y, x) = self.workload.geometry, self.workload.geometry.dimensions
        images, channels = g.batch * z.outputs, z.taps * g.channels
        shapes = (images, channels, y.inputs, x.inputs), (g.filters, channels, y.taps, x.taps)
        if g.is_channels_last:
            shapes = (images, y.inputs, x.inputs, channels), (y.taps, x.taps, channels, g.filters)
        _, top, left, _, bottom, right = self.workload.spelled("padding")
        return conv2d(
            *shapes,
            stride=(y.stride, x.stride),
            padding=(top, left, bottom, right),
            dilation=(y.dilation, x.dilation),
            layout="NHWC" if g.is_channels_last else "NCHW",
            precision=self.workload.precision,
        )
