"""Winograd's 3×3 convolution on a CPU, at stride 1 or 2.

A task transforms a block of squares, runs a GEMM for each point of the transform, and transforms
the results back, all in its core's cache.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from autotune.extent import is_at_least, is_symbolic
from autotune.ops.convolution import Conv2d, Conv3d, conv2d
from autotune.plan import Plan
from autotune.space import Config
from autotune.templates.cpu.gemm import BlockedGemm, Blocking, F, Runs
from autotune.templates.cpu.sizes import evenly, odd, pieces, room_for, rounded_up
from autotune.templates.gemm import GemmSpec
from autotune.templates.template import ceil_div
from autotune.templates.winograd_matrices import transforms as toom_cook

_SIDES = (2, 4)  # of a square of outputs
_TRANSFORMS = 12  # what a point's transform costs, in multiplications, for each channel or filter
_FEWEST_SQUARES = 12  # With fewer, the GEMM waits for the weights.
_FEW_CHANNELS = 4
_RUN = 4  # outputs, where the transform is along one axis
_MOST_TAPS = 5  # A transform for more would lose too many digits.


class Winograd(BlockedGemm[F]):
    block_sizes = (8, 16, 32, 64, 128)

    @property
    @abstractmethod
    def conv(self) -> Conv2d: ...

    @property
    def slices(self) -> tuple[int, int]:
        """These are the depths of the data and of the output."""
        return 1, 1

    def applies(self) -> bool:
        conv, s = self.conv, self.conv.sizes
        plain = conv.stride in ((1, 1), (2, 2)) and conv.dilation == (1, 1) and conv.groups == 1
        is_served = plain and s.kernel_height == s.kernel_width == 3 and conv.precision != "exact"
        # With an image's few colours it is no rival of bfloat16, and an exact layer may then round.
        is_outrun = conv.precision == "bfloat16" and is_at_least(_FEW_CHANNELS, s.channels)
        return super().applies() and is_served and not is_outrun

    @cached_property
    def gemm(self) -> GemmSpec:
        """The smallest squares give the most rows, so they bound the knobs."""
        return self._gemm_of(min(_SIDES))

    def _gemm_of(self, side: int) -> GemmSpec:
        """Each point of each image is one problem, and each square is a row of its A."""
        s, (rows, columns), points = self.conv.sizes, self._squares(side), self._span(side) ** 2
        packed = self.packed(points * s.channels, s.filters)
        return GemmSpec(s.batch * points, rows * columns, s.filters, s.channels, self.types, packed)

    @property
    def priority(self) -> int:
        return 20 if min(map(self._cost, _SIDES)) < self.conv.flops / 2 else 5

    @property
    def outruns_bfloat16(self) -> bool:
        """Return whether it should beat a direct GEMM that multiplies twice as fast.

        Its weight has eight times the bytes of that one's, so many squares must share it.
        """
        side = max(_SIDES)
        is_shared = math.prod(self._squares(side)) >= 3 * _FEWEST_SQUARES
        return is_shared and self._cost(side) < 0.4 * self.conv.flops / 2

    def blocking_knobs(self, blocks: Sequence[int]) -> dict[str, Sequence[int]]:
        return {"side": _SIDES, "block": blocks}

    def preferred(self) -> Config:
        return super().preferred() | {"side": min(_SIDES, key=self._cost), "block": 32}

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
        """Count the inputs that these outputs read along an axis. A square has as many points."""
        return (outputs - 1) * self.conv.stride[0] + 3

    def _cost(self, side: int) -> int:
        """Estimate the work, in multiplications."""
        s, (rows, columns) = self.conv.sizes, self._squares(side)
        gemms = max(rows * columns, _FEWEST_SQUARES) * s.channels * s.filters
        transforms = rows * columns * _TRANSFORMS * (max(s.channels, self.lanes) + s.filters)
        return s.batch * self._span(side) ** 2 * (gemms + transforms)

    def plan(self, config: Config) -> Plan:
        s, lanes, tile, side = self.conv.sizes, self.lanes, self.tile(config), config["side"]
        rows, columns = self._squares(side)
        down, across = evenly(rows, config["block"] // columns), evenly(columns, config["block"])
        blocks = ceil_div(rows, down), ceil_div(columns, across)
        points, kc = self._span(side) ** 2, evenly(s.channels, config["depth"])
        # Odd strides, in vectors, spread over the cache's sets.
        square_stride = ceil_div(s.channels, lanes)
        squares = room_for(down * across, config["block"])
        input_stride, c_stride = odd(squares * square_stride), odd(squares * tile.nr_vectors)
        pitch = odd(ceil_div(self._span(across * side), lanes) * lanes)
        fresh = down * side * self.conv.stride[0] * s.width
        is_nchw = self.conv.layout == "NCHW"
        blocking = Blocking(
            blocks=s.batch * blocks[0] * blocks[1],
            gemms=points,
            mc=[height * across for height in pieces(rows, down)],
            kc=kc,
            passes=points * ceil_div(s.channels, kc),
            work=points * (input_stride + c_stride) + self._span(down * side) * pitch,
            next_reads=Runs(s.channels, fresh, s.height * s.width)
            if is_nchw
            else Runs(1, fresh * s.channels),
        )
        variables = {
            **{"side": side, "down": down, "across": across, "blocks": blocks, "pitch": pitch},
            **{"square_stride": square_stride, "input_stride": input_stride, "c_stride": c_stride},
            **{"advance": fresh, "conv": self.conv, "slices": self.slices},
        }
        return self.assemble(self._gemm_of(side), config, blocking, **variables)


class WinogradConv2d(Winograd[Conv2d]):
    name = "conv2d_winograd.cpu"
    computes = Conv2d
    file = "cpu/conv2d_winograd.cl.j2"

    @property
    def conv(self) -> Conv2d:
        return self.workload

    def applies_to_symbols(self) -> bool:
        return self.workload.has_fixed_taps and self.applies()


class WinogradConv1d(BlockedGemm[Conv2d]):
    """The transform is along one axis, so a square is a run of four outputs.

    A long filter is cut into segments of four taps. Each then reads the transformed inputs of the
    run after the last one's, so the micro-kernel sums the segments as it does a window's taps.
    With a dilation of d the signal is d interleaved ones, and a task takes one of those phases.
    """

    name = "conv1d_winograd.cpu"
    computes = Conv2d
    file = "cpu/conv1d_winograd.cl.j2"
    block_sizes = (12, 18, 24, 48, 96)

    def applies(self) -> bool:
        conv, s = self.workload, self.workload.sizes
        is_signal = s.height == s.out_height == s.kernel_height == 1 and not conv.padding[0]
        stride, dilation, taps = conv.stride[1], conv.dilation[1], s.kernel_width
        is_served = (stride, dilation, taps) == (2, 1, 3) or (stride == 1 and taps >= 3)
        is_plain = conv.groups == 1 and (dilation == 1 or conv.is_channels_last)
        return (
            super().applies() and is_signal and is_served and is_plain and conv.precision != "exact"
        )

    def applies_to_symbols(self) -> bool:
        return self.workload.has_fixed_taps and self.applies()

    @cached_property
    def gemm(self) -> GemmSpec:
        s = self.workload.sizes
        k, problems = self.segments * s.channels, s.batch * self.phases * self.points
        packed = self.packed(self.points * k, s.filters)
        return GemmSpec(problems, self.runs, s.filters, k, self.types, packed)

    @property
    def phases(self) -> int:
        return self.workload.dilation[1]

    @property
    def runs(self) -> int:
        """Count those of one phase."""
        return ceil_div(self.workload.sizes.out_width, _RUN * self.phases)

    @property
    def segment_taps(self) -> int:
        taps = self.workload.sizes.kernel_width
        return taps if taps <= _MOST_TAPS else _RUN

    @property
    def segments(self) -> int:
        return ceil_div(self.workload.sizes.kernel_width, self.segment_taps)

    @property
    def points(self) -> int:
        return (_RUN - 1) * self.workload.stride[1] + self.segment_taps

    @property
    def priority(self) -> int:
        s = self.workload.sizes
        gemms = max(self.runs, _FEWEST_SQUARES) * self.gemm.k * s.filters
        transforms = self.runs * _TRANSFORMS * (max(s.channels, self.lanes) + s.filters)
        return 20 if self.gemm.batch * (gemms + transforms) < self.workload.flops / 2 else 5

    def preferred(self) -> Config:
        return super().preferred() | {"block": 24}

    def plan(self, config: Config) -> Plan:
        conv, s, lanes, tile = self.workload, self.workload.sizes, self.lanes, self.tile(config)
        across, spare = evenly(self.runs, config["block"]), self.segments - 1
        kc = evenly(s.channels, config["depth"] // self.segments)
        square_stride, fresh = odd(ceil_div(s.channels, lanes)), _RUN * across * conv.stride[1]
        runs = room_for(across, config["block"])
        input_stride, c_stride = odd((runs + spare) * square_stride), odd(runs * tile.nr_vectors)
        pitch = rounded_up(fresh + self.segments * self.segment_taps - 1, lanes)
        next_reads = Runs(1, fresh * s.channels)
        if self.phases > 1:
            next_reads = Runs(fresh, s.channels, self.phases * s.channels)
        blocking = Blocking(
            blocks=s.batch * self.phases * ceil_div(self.runs, across),
            gemms=self.points,
            mc=[across],
            kc=kc,
            passes=self.points * ceil_div(s.channels, kc),
            work=self.points * (input_stride + c_stride) + pitch,
            next_reads=next_reads if conv.is_channels_last else Runs(s.channels, fresh, s.width),
        )
        variables = {
            **{"conv": conv, "slices": (1, 1), "side": _RUN, "across": across, "pitch": pitch},
            **{"square_stride": square_stride, "input_stride": input_stride, "c_stride": c_stride},
            **{"blocks": ceil_div(self.runs, across), "segments": self.segments},
            **{"segment_taps": self.segment_taps, "matrices": toom_cook(_RUN, self.segment_taps)},
        }
        return self.assemble(self.gemm, config, blocking, **variables)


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

    def applies_to_symbols(self) -> bool:
        is_depth_fixed = not is_symbolic(self.workload.geometry.dimensions[0])
        return self.workload.has_fixed_taps and is_depth_fixed and self.applies()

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
