"""Deformable convolution on a CPU. One launch puts the image's channels innermost. In the next, a
block of pixels samples a slab of them for one tap, and takes it through its panels of the weights.
"""

from dataclasses import replace

from autotune.ops.deformable import DeformableConv2d
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.core import Block, Blocked, Runs
from autotune.templates.cpu.prelude import launch_tasks
from autotune.templates.cpu.sizes import evenly, pieces, spread, up_to
from autotune.templates.template import ceil_div
from autotune.tensor import Tensor


class CpuDeformable(Blocked[DeformableConv2d]):
    name = "deformable_conv2d.cpu"
    computes = DeformableConv2d
    file = "cpu/deformable.cl.j2"

    @property
    def n(self) -> int:
        return self.workload.geometry.filters

    def knobs(self) -> Space:
        g = self.workload.geometry
        blocks = up_to(g.output_pixels, [32, 64, 128, 256, 512])
        return self.shared_knobs(g.output_pixels, g.channels, block=blocks)

    def preferred(self) -> Config:
        return self.shared_preferences() | {"block": 128, "depth": 256}

    def plan(self, config: Config) -> Plan:
        g, lanes, tile = self.workload.geometry, self.lanes, self.tile(config)
        count, depth = evenly(g.output_pixels, config["block"]), evenly(g.channels, config["depth"])
        sums, pixel = (count + lanes) * tile.vectors, spread(depth + lanes - 1)
        batch, channels, height, width = self.workload.data
        block = Block(
            counts=pieces(g.output_pixels, count),
            k=g.channels * g.taps,
            slabs=ceil_div(g.channels, depth) * g.taps,
            work=sums * self.panels(tile) + ceil_div(count * pixel, lanes),
            next_reads=Runs(1, count * channels),
        )
        variables = {"g": g, "count": count, "depth": depth, "sums": sums, "pixel": pixel}
        blocks = g.groups * batch * ceil_div(g.output_pixels, count)
        plan = self.assemble(config, block, blocks, variables, g.groups * self.panels(tile))

        [product] = plan.launches
        framed = Tensor((batch * (height + 3) * (width + 3) * channels + lanes,), "float32")
        framing = launch_tasks("frame", ("data", "framed"), batch * (height + 3), self.target)
        return replace(
            plan,
            launches=(framing, replace(product, arguments=("framed", *product.arguments[1:]))),
            temporaries={**plan.temporaries, "framed": framed},
        )
