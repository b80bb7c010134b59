"""Winograd's F(2,3) and F(4,3) on a CPU: a task transforms, multiplies and transforms back."""

from autotune.ops.convolution import Conv2d
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.core import PAUSE, Region, Blocked, ceil_div, evenly, pieces


class WinogradConv2d(Blocked[Conv2d]):
    name = "conv2d_winograd.cpu"
    computes = Conv2d

    def applies(self) -> bool:
        conv, s = self.workload, self.workload.sizes
        plain = conv.stride == conv.dilation == (1, 1) and conv.groups == 1
        return super().applies() and plain and s.kernel_height == s.kernel_width == 3

    @property
    def priority(self) -> int:
        return 5

    def knobs(self) -> Space:
        return Space(
            side=[2, 4],
            tile_rows=[2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14],
            tile_vectors=[1, 2, 3, 4, 5],
            block=[8, 16, 32, 64, 128],
            depth=[64, 128, 256, 1024],
            shares=[1, 2, 4, 8],
        )

    def preferred(self) -> Config:
        return {"side": 4, "tile_rows": 6, "tile_vectors": 4, "block": 32, "depth": 64, "shares": 1}

    def lay_out(self, config: Config) -> Plan:
        s, lanes, tile, side = self.workload.sizes, self.lanes, self.tile(config), config["side"]
        rows, columns = ceil_div(s.out_height, side), ceil_div(s.out_width, side)
        down, across = evenly(rows, config["block"] // columns), evenly(columns, config["block"])
        blocks = ceil_div(rows, down), ceil_div(columns, across)
        points, panels = (side + 2) ** 2, ceil_div(s.filters, tile.vectors * lanes)
        shares = min(config["shares"], panels)
        # Odd strides, in vectors, spread over the cache's sets.
        square_step = ceil_div(s.channels, lanes)
        input_step, sum_step = (down * across * square_step) | 1, (down * across * tile.vectors) | 1
        pitch = (ceil_div(across * side + 2, lanes) * lanes) | 1
        pauses = points * ceil_div(down * across, tile.rows) * ceil_div(s.channels, PAUSE)
        fresh = down * side * s.width
        if self.workload.layout == "NCHW":
            reads = Region.of(s.channels, fresh, s.height * s.width, pauses * (panels // shares))
            writes = Region.of(
                tile.vectors * lanes, down * side * s.out_width, s.out_height * s.out_width, pauses
            )
        else:
            reads = Region.of(1, fresh * s.channels, 0, pauses * (panels // shares))
            writes = Region.of(down * side * s.out_width, tile.vectors * lanes, s.filters, pauses)
        constants = {
            "pause": PAUSE,
            "reads": reads,
            "writes": writes,
            "advance": fresh,
            **{"side": side, "down": down, "across": across, "blocks": blocks, "pitch": pitch},
            **{"square_step": square_step, "input_step": input_step, "sum_step": sum_step},
            **{"tile": tile, "panels": panels, "shares": shares},
            "counts": [height * across for height in pieces(rows, down)],
            "depth": evenly(s.channels, config["depth"]),
        }
        return self.assemble(
            "conv2d",
            constants,
            tasks=shares * s.batch * blocks[0] * blocks[1],
            work=points * (input_step + sum_step) + (down * side + 2) * pitch,
            packed=panels * points * s.channels * tile.vectors,
            packers=panels * tile.vectors,
        )
