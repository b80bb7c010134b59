"""Deformable convolution on a CPU.

One launch puts the image's channels innermost. In the next, a task samples KC channels under one
tap for its block of pixels, and takes those samples, as A, through its packed panels.
"""

from dataclasses import replace
from functools import cached_property

from autotune.ops.deformable import DeformableConv2d
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.gemm import BlockedGemm, Blocking, Runs
from autotune.templates.cpu.prelude import launch_tasks
from autotune.templates.cpu.sizes import evenly, pieces, spread
from autotune.templates.gemm import GemmSpec
from autotune.templates.template import ceil_div
from autotune.tensor import Tensor


class CpuDeformable(BlockedGemm[DeformableConv2d]):
    name = "deformable_conv2d.cpu"
    computes = DeformableConv2d
    file = "cpu/deformable.cl.j2"

    @cached_property
    def gemm(self) -> GemmSpec:
        g = self.workload.geometry
        m, n, k = g.output_pixels, g.filters, g.channels * g.taps
        return GemmSpec(g.batch * g.groups, m, n, k, self.types, self.packed(k, n, g.groups))

    def knobs(self) -> Space:
        return self.shared_knobs(self.workload.geometry.channels)

    def preferred(self) -> Config:
        return super().preferred() | {"depth": 256}

    def plan(self, config: Config) -> Plan:
        g, lanes, tile = self.workload.geometry, self.lanes, self.tile(config)
        mc, kc = evenly(g.output_pixels, config["block"]), evenly(g.channels, config["depth"])
        c_size, pixel = (mc + lanes) * tile.nr_vectors, spread(kc + lanes - 1)
        batch, channels, height, width = self.workload.data
        blocking = Blocking(
            blocks=self.gemm.batch * ceil_div(g.output_pixels, mc),
            mc=pieces(g.output_pixels, mc),
            kc=kc,
            passes=ceil_div(g.channels, kc) * g.taps,
            work=c_size * self.panels(tile) + ceil_div(mc * pixel, lanes),
            next_reads=Runs(1, mc * channels),
        )
        plan = self.assemble(self.gemm, config, blocking, g=g, c_size=c_size, pixel=pixel)

        [main] = plan.launches
        framed = Tensor((batch * (height + 3) * (width + 3) * channels + lanes,), "float32")
        framing = launch_tasks("frame", ("data", "framed"), batch * (height + 3), self.target)
        return replace(
            plan,
            launches=(framing, replace(main, arguments=("framed", *main.arguments[1:]))),
            temporaries={**plan.temporaries, "framed": framed},
        )
