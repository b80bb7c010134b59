"""Direct convolution on a CPU, as an implicit GEMM.

A row of A is the window of one output pixel, and a column of B is one filter. No im2col matrix is
made: a task copies the padded patch of the image under its block, and the micro-kernel walks the
windows in there.
"""

from functools import cached_property
from typing import NamedTuple

from autotune.ops.convolution import Conv2d, ConvSizes
from autotune.plan import Plan
from autotune.space import Config
from autotune.templates.cpu.gemm import BlockedGemm, Blocking, Runs
from autotune.templates.cpu.sizes import evenly, pieces, spread
from autotune.templates.gemm import GemmSpec
from autotune.templates.template import ceil_div


class Axis(NamedTuple):
    """One axis of a patch: `runs` runs of `length` inputs, `stride` apart in the image."""

    blocks: int
    outputs: int  # of one block
    runs: int
    length: int
    stride: int
    dilation: int
    output_step: int  # in the patch, from one output's window to the next
    tap_step: int

    @staticmethod
    def of(extent: int, most: int, taps: int, stride: int, dilation: int) -> "Axis":
        """Take the whole span that a block reads, or a run for each tap if that is less."""
        outputs = evenly(extent, most)
        blocks, span = ceil_div(extent, outputs), (outputs - 1) * stride + (taps - 1) * dilation + 1
        if span <= taps * outputs:
            return Axis(blocks, outputs, 1, span, 1, dilation, stride, dilation)
        return Axis(blocks, outputs, taps, outputs, stride, dilation, 1, outputs)

    @property
    def size(self) -> int:
        return self.runs * self.length

    def source(self, index: str) -> str:
        """Return C for how far into the image a place in the patch lies."""
        if self.runs == 1:
            return f"(long){index} * {self.stride}"
        return (
            f"{index} / {self.length}L * {self.dilation} + {index} % {self.length}L * {self.stride}"
        )


class PatchStrides(NamedTuple):
    """The strides of a patch, which keeps the image's layout."""

    channel: int
    row: int
    column: int


class DirectConv2d(BlockedGemm[Conv2d]):
    name = "conv2d_direct.cpu"
    computes = Conv2d
    file = "cpu/conv2d_direct.cl.j2"

    def applies(self) -> bool:
        return super().applies() and not self.workload.is_depthwise

    @cached_property
    def sizes(self) -> ConvSizes:
        """Where each output reads only its own pixel, an image is one long row."""
        conv, s = self.workload, self.workload.sizes
        if (s.kernel_height, s.kernel_width, *conv.stride) != (1, 1, 1, 1) or any(conv.padding):
            return s
        batch = s.batch if conv.layout == "NCHW" else 1
        width = s.batch * s.height * s.width // batch
        return s._replace(batch=batch, height=1, width=width, out_height=1, out_width=width)

    @cached_property
    def gemm(self) -> GemmSpec:
        """Each group of each image is one problem."""
        conv, s = self.workload, self.sizes
        m, n = s.out_height * s.out_width, s.filters // conv.groups
        k = conv.group_channels * s.kernel_height * s.kernel_width
        return GemmSpec(s.batch * conv.groups, m, n, k, self.types, self.packed(k, n, conv.groups))

    def plan(self, config: Config) -> Plan:
        conv, s, lanes, tile = self.workload, self.sizes, self.lanes, self.tile(config)
        channels, taps = conv.group_channels, s.kernel_height * s.kernel_width
        pixels, kc = config["block"], evenly(channels, config["depth"] // taps)
        across = Axis.of(s.out_width, pixels, s.kernel_width, conv.stride[1], conv.dilation[1])
        rows = pixels // s.out_width
        down = Axis.of(s.out_height, rows, s.kernel_height, conv.stride[0], conv.dilation[0])
        # The inputs that the next block reads and this one does not, and how far on they start.
        if across.blocks == 1:
            fresh = down.outputs * conv.stride[0] * s.width
        else:
            fresh = across.outputs * conv.stride[1]
        advance = fresh + max(s.kernel_height - conv.stride[0], 0) * s.width
        if conv.layout == "NCHW":
            strides = PatchStrides(spread(down.size * across.size), across.size, 1)
            patch = channels * strides.channel
            next_reads = Runs(channels, fresh, s.height * s.width)
        else:
            strides = PatchStrides(1, across.size * spread(channels), spread(channels))
            patch, next_reads = down.size * strides.row, Runs(1, fresh * s.channels)
        c_size = (down.outputs * across.outputs + lanes) * tile.nr_vectors
        heights, widths = pieces(s.out_height, down.outputs), pieces(s.out_width, across.outputs)
        blocking = Blocking(
            blocks=self.gemm.batch * down.blocks * across.blocks,
            mc=[height * width for height in heights for width in widths],
            kc=kc,
            passes=ceil_div(channels, kc),
            work=c_size + ceil_div(patch, lanes) + 1,
            next_reads=next_reads,
        )
        layout = {"down": down, "across": across, "strides": strides, "c_size": c_size}
        return self.assemble(self.gemm, config, blocking, sizes=s, advance=advance, **layout)
