"""Convolutions on a CPU that have a `Geometry`: filters times a patch whose channels are innermost.

A block of outputs lies within one slice of the depth, and skips the taps in the depth's padding.
"""

import math
from abc import abstractmethod
from typing import NamedTuple

from autotune.ops.convolution_nd import Conv3d, Convolution, Transposed
from autotune.ops.geometry import Dimension, Geometry
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.conv2d_direct import Axis
from autotune.templates.cpu.core import Block, Blocked, F, Runs
from autotune.templates.cpu.sizes import evenly, pieces, spread, up_to
from autotune.templates.template import ceil_div


class Phases(NamedTuple):
    """One dimension as so many forward convolutions, whose outputs take turns.

    A transposed one has a phase for each step of its stride, and each tap belongs to one of them.
    """

    phases: int
    window: Dimension  # all that the phases read, and the outputs of each
    bundle: int  # taps that are multiplied in one go; every phase has a multiple
    tap_step: int  # from one tap of a phase to the next
    window_step: int  # the same in the window

    @staticmethod
    def of(d: Dimension, is_transposed: bool) -> "Phases":
        if not is_transposed:
            return Phases(1, d, d.taps, 1, 1)
        common = math.gcd(d.stride, d.dilation)
        tap_step = d.stride // common
        nearest, furthest = ((t * d.dilation - d.before) // d.stride for t in (0, d.taps - 1))
        window = Dimension(d.inputs, ceil_div(d.outputs, d.stride), furthest - nearest + 1)
        bundle = 1 if d.taps % tap_step else d.taps // tap_step
        window_step = -d.dilation // common
        return Phases(d.stride, window._replace(before=furthest), bundle, tap_step, window_step)


class Patches(Blocked[F]):
    file = "cpu/patches.j2"

    @property
    @abstractmethod
    def geometry(self) -> Geometry: ...

    @property
    def channels(self) -> int:
        """The floats of a pixel in the patch."""
        return self.geometry.channels

    @property
    def k(self) -> int:
        """The vectors of a panel, for each of the tile's."""
        return self.channels * self.geometry.taps

    @property
    def n(self) -> int:
        return self.geometry.filters

    @property
    def phases(self) -> list[Phases]:
        """Down and across."""
        return [Phases.of(d, self.geometry.is_transposed) for d in self.geometry.dimensions[1:]]

    def knobs(self) -> Space:
        pixels = math.prod(each.window.outputs for each in self.phases)
        depth = self.channels * math.prod(each.bundle for each in self.phases)
        return self.shared_knobs(pixels, depth, block=up_to(pixels, [32, 64, 128, 256, 512]))

    def preferred(self) -> Config:
        return self.shared_preferences() | {"block": 128}

    def plan(self, config: Config) -> Plan:
        g, channels, lanes, tile = self.geometry, self.channels, self.lanes, self.tile(config)
        z, (y, x) = g.dimensions[0], self.phases
        down = Axis.of(y.window.outputs, config["block"] // x.window.outputs, *y.window[2:5])
        # Rows are copied whole.
        _, width, taps, stride, dilation, _ = x.window
        outputs = evenly(width, config["block"])
        span = (outputs - 1) * stride + (taps - 1) * dilation + 1
        across = Axis(ceil_div(width, outputs), outputs, 1, span, 1, dilation, stride, dilation)

        depth = evenly(channels, config["depth"] // (y.bundle * x.bundle))
        plane = down.size * across.size * spread(channels)
        planes = ceil_div(z.taps, Phases.of(z, g.is_transposed).tap_step)
        sums = (down.outputs * outputs * x.phases + lanes) * tile.vectors
        line = (outputs * x.phases + lanes) * tile.vectors if g.is_transposed else 0
        # The pixels that the next block reads and this one does not, and how far on they start.
        fresh = outputs * stride
        fresh = fresh if across.blocks > 1 else down.outputs * y.window.stride * x.window.inputs
        advance = fresh + max(y.window.taps - y.window.stride, 0) * x.window.inputs
        if z.inputs > 1:
            fresh += (
                (down.size - down.outputs * y.window.stride)
                * x.window.inputs
                * (across.blocks == 1)
            )
            advance = y.window.inputs * x.window.inputs
        per_float, steps = 4 // self.workload.inputs["data"].itemsize, g.data_strides
        runs = 1 if g.is_channels_last else g.channels
        heights, widths = pieces(y.window.outputs, down.outputs), pieces(width, outputs)
        block = Block(
            counts=[height * width for height in heights for width in widths],
            k=self.k,
            slabs=ceil_div(channels, depth) * planes * g.taps // (z.taps * y.bundle * x.bundle),
            work=sums + line + ceil_div(planes * plane, lanes) + 1,
            next_reads=Runs(runs, fresh * steps.pixel // per_float, steps.channel // per_float),
        )
        variables = {
            **{"g": g, "y": y, "x": x, "down": down, "across": across, "channels": channels},
            **{"k": self.k, "depth": depth, "pixel": spread(channels), "plane": plane},
            **{"sums": sums, "line": line, "advance": advance, "runs": runs},
        }
        blocks = g.groups * g.batch * z.outputs * down.blocks * across.blocks
        return self.assemble(config, block, blocks, variables, g.groups * self.panels(tile))


class FloatPatches(Patches[Convolution]):
    @property
    def geometry(self) -> Geometry:
        return self.workload.geometry


class CpuConv3d(FloatPatches):
    name = "conv3d_direct.cpu"
    computes = Conv3d


class CpuTransposed(FloatPatches):
    name = "conv_transpose.cpu"
    computes = Transposed
