"""Convolutions on a CPU that have a `Geometry`, as an implicit GEMM.

A row of A is the window of one output pixel, in a copied patch whose channels are innermost. A
block of outputs lies within one slice of the depth, and skips the taps in the depth's padding.
"""

import math
from abc import abstractmethod
from functools import cached_property
from typing import NamedTuple

from autotune.ops.convolution import Conv3d, Convolution, Transposed
from autotune.ops.geometry import Dimension, Geometry
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.conv2d_direct import Axis
from autotune.templates.cpu.gemm import BlockedGemm, Blocking, F, Runs
from autotune.templates.cpu.sizes import evenly, pieces, spread
from autotune.templates.gemm import GemmSpec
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


class Patches(BlockedGemm[F]):
    file = "cpu/patches.cl.j2"

    @property
    @abstractmethod
    def geometry(self) -> Geometry: ...

    @property
    def channels(self) -> int:
        """The words of one pixel in the patch."""
        return ceil_div(self.geometry.channels, self.microkernel.k_pack)

    @cached_property
    def gemm(self) -> GemmSpec:
        """Each group of each output slice is one problem. K has the taps of every phase."""
        g = self.geometry
        m = math.prod(each.window.outputs for each in self.phases)
        n, k = g.filters, self.channels * g.taps
        batch = g.batch * g.groups * g.dimensions[0].outputs
        return GemmSpec(batch, m, n, k, self.types, self.packed(k, n, g.groups))

    @property
    def phases(self) -> list[Phases]:
        """The phases down the image, and those across it."""
        return [Phases.of(d, self.geometry.is_transposed) for d in self.geometry.dimensions[1:]]

    def knobs(self) -> Space:
        return self.shared_knobs(self.channels * math.prod(each.bundle for each in self.phases))

    def plan(self, config: Config) -> Plan:
        g, channels, lanes, tile = self.geometry, self.channels, self.lanes, self.tile(config)
        z, (y, x) = g.dimensions[0], self.phases
        down = Axis.of(y.window.outputs, config["block"] // x.window.outputs, *y.window[2:5])
        # Rows are copied whole.
        _, width, taps, stride, dilation, _ = x.window
        outputs = evenly(width, config["block"])
        span = (outputs - 1) * stride + (taps - 1) * dilation + 1
        across = Axis(ceil_div(width, outputs), outputs, 1, span, 1, dilation, stride, dilation)

        kc = evenly(channels, config["depth"] // (y.bundle * x.bundle))
        plane = down.size * across.size * spread(channels)
        planes = ceil_div(z.taps, Phases.of(z, g.is_transposed).tap_step)
        c_size = (down.outputs * outputs * x.phases + lanes) * tile.nr_vectors
        line = (outputs * x.phases + lanes) * tile.nr_vectors if g.is_transposed else 0
        # The pixels that the next block reads and this one does not, and how far on they start.
        fresh = outputs * stride
        fresh = fresh if across.blocks > 1 else down.outputs * y.window.stride * x.window.inputs
        advance = fresh + max(y.window.taps - y.window.stride, 0) * x.window.inputs
        if z.inputs > 1:
            if across.blocks == 1:
                fresh += (down.size - down.outputs * y.window.stride) * x.window.inputs
            advance = y.window.inputs * x.window.inputs
        per_word, strides = 4 // self.workload.inputs["data"].itemsize, g.data_strides
        runs = 1 if g.is_channels_last else g.channels
        heights, widths = pieces(y.window.outputs, down.outputs), pieces(width, outputs)
        blocking = Blocking(
            blocks=self.gemm.batch * down.blocks * across.blocks,
            mc=[height * width for height in heights for width in widths],
            kc=kc,
            passes=ceil_div(channels, kc) * planes * g.taps // (z.taps * y.bundle * x.bundle),
            work=c_size + line + ceil_div(planes * plane, lanes) + 1,
            next_reads=Runs(runs, fresh * strides.pixel // per_word, strides.channel // per_word),
        )
        variables = {
            **{"g": g, "y": y, "x": x, "down": down, "across": across, "channels": channels},
            **{"pixel": spread(channels), "plane": plane, "c_size": c_size, "line": line},
            **{"advance": advance, "runs": runs},
        }
        return self.assemble(self.gemm, config, blocking, **variables)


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
