"""A separable convolution on a CPU.

A task convolves a few rows into its core's cache, and multiplies them from there. The next rows
arrive from memory meanwhile, which the depthwise half would otherwise wait for.
"""

from autotune.ops.separable import SeparableConv2d
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.core import Block, Blocked, Runs
from autotune.templates.cpu.depthwise import row_tiles, unrolled
from autotune.templates.cpu.sizes import evenly, spread, up_to
from autotune.templates.template import ceil_div


class CpuSeparable(Blocked[SeparableConv2d]):
    name = "separable_conv2d.cpu"
    computes = SeparableConv2d
    file = "cpu/separable.cl.j2"

    def applies(self) -> bool:
        return self.workload.data[-1] >= self.lanes

    @property
    def n(self) -> int:
        return self.workload.filters

    def knobs(self) -> Space:
        s = self.workload.depthwise.sizes
        pixels = s.out_height * s.out_width
        return self.shared_knobs(
            pixels,
            s.channels,
            block=up_to(pixels, [16, 32, 64, 128, 256]),
            depthwise_tile=row_tiles(s.out_width, self.target),
        )

    def preferred(self) -> Config:
        width = self.workload.depthwise.sizes.out_width
        return self.shared_preferences() | {"block": 32, "depthwise_tile": evenly(width, 8)}

    def plan(self, config: Config) -> Plan:
        depthwise, lanes, tile = self.workload.depthwise, self.lanes, self.tile(config)
        s, cores = depthwise.sizes, self.target.compute_units
        # As many blocks as the cores can share evenly, since sharing one repeats its first half.
        blocks = ceil_div(s.out_height, max(config["block"] // s.out_width, 1))
        if s.batch % cores:
            blocks = min(ceil_div(blocks, cores) * cores, s.out_height)
        heights = sorted({ceil_div(s.out_height, blocks), s.out_height // blocks}, reverse=True)
        pixels, pitch = heights[0] * s.out_width, spread(s.channels)
        depth = evenly(s.channels, config["depth"])
        block = Block(
            counts=[height * s.out_width for height in heights],
            k=s.channels,
            slabs=ceil_div(s.channels, depth),
            work=pixels * tile.vectors + ceil_div(pixels * pitch, lanes),
            next_reads=Runs(1, heights[0] * depthwise.stride[0] * s.width * s.channels),
        )
        variables = {
            **{"blocks": blocks, "pixels": pixels, "pitch": pitch, "depth": depth},
            **{"row_tile": config["depthwise_tile"], "unrolled_taps": unrolled(s.kernel_width)},
        }
        return self.assemble(config, block, s.batch * blocks, variables, self.panels(tile))
