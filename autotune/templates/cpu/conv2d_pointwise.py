"""A 1×1 NCHW convolution on a CPU, as the weights times the image.

Vectors lie along the pixels, as they do in memory, so nothing is transposed.
"""

from autotune.ops.convolution import Conv2d
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.core import Block, Blocked, Runs
from autotune.templates.cpu.sizes import evenly, pieces, up_to
from autotune.templates.template import ceil_div


class PointwiseConv2d(Blocked[Conv2d]):
    name = "conv2d_pointwise.cpu"
    computes = Conv2d
    file = "cpu/conv2d_pointwise.cl.j2"

    def applies(self) -> bool:
        conv, s = self.workload, self.workload.sizes
        is_pointwise = (s.kernel_height, s.kernel_width, *conv.stride, conv.groups) == (1,) * 5
        return (
            super().applies() and is_pointwise and conv.layout == "NCHW" and not any(conv.padding)
        )

    @property
    def n(self) -> int:
        return self.workload.sizes.height * self.workload.sizes.width

    @property
    def priority(self) -> int:
        """A small image would leave much of its last panel empty."""
        return 20 if self.n >= 16 * self.lanes else 5

    def knobs(self) -> Space:
        s = self.workload.sizes
        blocks = up_to(s.filters, [32, 64, 128, 256, 512])
        return self.shared_knobs(s.filters, s.channels, block=blocks, strip=[1, 2, 4, 8])

    def preferred(self) -> Config:
        return self.shared_preferences() | {"block": 256, "strip": 4, "prefetch": 0}

    def plan(self, config: Config) -> Plan:
        s, tile = self.workload.sizes, self.tile(config)
        rows, depth = evenly(s.filters, config["block"]), evenly(s.channels, config["depth"])
        blocks, strip = ceil_div(s.filters, rows), min(config["strip"], self.panels(tile))
        block = Block(
            counts=pieces(s.filters, rows),
            k=s.channels,
            slabs=ceil_div(s.channels, depth),
            work=(rows + strip * s.channels) * tile.vectors,
            next_reads=Runs(s.channels, strip * tile.vectors * self.lanes, self.n),
        )
        # What is fetched ahead is the next strip, while the tiles work through this one.
        fetch = block.next_reads.fetched_by(strip * block.slabs * ceil_div(rows, tile.rows))
        variables = {
            **{"block": rows, "blocks": blocks, "depth": depth, "strip": strip},
            **{"fetch": fetch if config["prefetch"] else None},
        }
        return self.assemble(config, block, s.batch * blocks, variables, packers=0)
