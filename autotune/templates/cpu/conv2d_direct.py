"""Direct convolution on a CPU: vectors of filters times pixels broadcast from a padded patch."""

from functools import cached_property
from typing import NamedTuple

from autotune.ops.convolution import Conv2d, ConvSizes
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.core import PAUSE, Region, Blocked, ceil_div, evenly, pieces, spread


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
        """The whole span that a block reads, or a run for each tap if that is less."""
        outputs = evenly(extent, most)
        blocks, span = ceil_div(extent, outputs), (outputs - 1) * stride + (taps - 1) * dilation + 1
        if span <= taps * outputs:
            return Axis(blocks, outputs, 1, span, 1, dilation, stride, dilation)
        return Axis(blocks, outputs, taps, outputs, stride, dilation, 1, outputs)

    @property
    def size(self) -> int:
        return self.runs * self.length

    def source(self, index: str) -> str:
        """In C, how far into the image a place in the patch lies."""
        if self.runs == 1:
            return f"{index} * {self.stride}L"
        return (
            f"{index} / {self.length} * {self.dilation}L + {index} % {self.length} * {self.stride}L"
        )


class Steps(NamedTuple):
    """The strides of a patch, which keeps the image's layout."""

    channel: int
    row: int
    column: int


class DirectConv2d(Blocked[Conv2d]):
    name = "conv2d_direct.cpu"
    computes = Conv2d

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

    def knobs(self) -> Space:
        return Space(
            tile_rows=[2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14],
            tile_vectors=[1, 2, 3, 4, 5],
            block=[32, 64, 128, 256, 512],
            depth=[64, 128, 256, 1024],
            shares=[1, 2, 4, 8],
        )

    def preferred(self) -> Config:
        return {"tile_rows": 6, "tile_vectors": 4, "block": 128, "depth": 256, "shares": 2}

    def lay_out(self, config: Config) -> Plan:
        conv, s, lanes, tile = self.workload, self.sizes, self.lanes, self.tile(config)
        channels, filters = conv.group_channels, s.filters // conv.groups
        taps = s.kernel_height * s.kernel_width
        block = config["block"]
        across = Axis.of(s.out_width, block, s.kernel_width, conv.stride[1], conv.dilation[1])
        rows = block // s.out_width
        down = Axis.of(s.out_height, rows, s.kernel_height, conv.stride[0], conv.dilation[0])
        if conv.layout == "NCHW":
            steps = Steps(spread(down.size * across.size), across.size, 1)
            patch = channels * steps.channel
        else:
            steps = Steps(1, across.size * spread(channels), spread(channels))
            patch = down.size * steps.row
        panels = ceil_div(filters, tile.vectors * lanes)
        shares = min(config["shares"], panels)
        sums = (down.outputs * across.outputs + max(tile.rows, lanes)) * tile.vectors
        counts = [
            h * w
            for h in pieces(s.out_height, down.outputs)
            for w in pieces(s.out_width, across.outputs)
        ]
        pause = max(PAUSE // taps, 1)
        pauses = ceil_div(counts[0], tile.rows) * ceil_div(channels, pause)
        fresh = (
            down.outputs * conv.stride[0] * s.width
            if across.blocks == 1
            else across.outputs * conv.stride[1]
        )
        advance = fresh + max(s.kernel_height - conv.stride[0], 0) * s.width
        if conv.layout == "NCHW":
            reads = Region.of(channels, fresh, s.height * s.width, pauses * (panels // shares))
            writes = Region.of(tile.vectors * lanes, counts[0], s.out_height * s.out_width, pauses)
        else:
            reads = Region.of(1, fresh * s.channels, 0, pauses * (panels // shares))
            writes = Region.of(counts[0], tile.vectors * lanes, s.filters, pauses)
        constants = {
            "pause": pause,
            "reads": reads,
            "writes": writes,
            "advance": advance,
            "counts": counts,
            **{"sizes": s, "channels": channels, "filters": filters, "panels": panels},
            **{"down": down, "across": across, "steps": steps, "tile": tile, "sums": sums},
            **{"shares": shares, "depth": evenly(channels, config["depth"] // taps)},
        }
        return self.assemble(
            "conv2d",
            constants,
            tasks=conv.groups * shares * s.batch * down.blocks * across.blocks,
            work=sums + ceil_div(patch, lanes) + 1,
            packed=conv.groups * panels * channels * taps * tile.vectors,
            packers=conv.groups * panels,
        )
