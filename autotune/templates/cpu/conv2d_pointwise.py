"""A 1×1 NCHW convolution on a CPU. A is the weight, and B is the image.

Vectors lie along the pixels, as they do in memory, so nothing is transposed.
"""

from collections.abc import Sequence
from functools import cached_property

from autotune.ops.convolution import Conv2d
from autotune.plan import Plan
from autotune.space import Config
from autotune.templates.cpu.gemm import BlockedGemm, Blocking, Runs
from autotune.templates.cpu.sizes import evenly, pieces
from autotune.templates.gemm import GemmSpec
from autotune.templates.template import ceil_div


class PointwiseConv2d(BlockedGemm[Conv2d]):
    name = "conv2d_pointwise.cpu"
    computes = Conv2d
    file = "cpu/conv2d_pointwise.cl.j2"

    def applies(self) -> bool:
        conv, s = self.workload, self.workload.sizes
        is_pointwise = (s.kernel_height, s.kernel_width, *conv.stride, conv.groups) == (1,) * 5
        return (
            super().applies() and is_pointwise and conv.layout == "NCHW" and not any(conv.padding)
        )

    @cached_property
    def gemm(self) -> GemmSpec:
        s = self.workload.sizes
        return GemmSpec(s.batch, s.filters, s.height * s.width, s.channels, self.types, {})

    @property
    def priority(self) -> int:
        """A small image would leave much of its last panel empty."""
        return 20 if self.gemm.n >= 16 * self.lanes else 5

    def blocking_knobs(self, blocks: Sequence[int]) -> dict[str, Sequence[int]]:
        return {"block": blocks, "strip": [1, 2, 4, 8]}

    def preferred(self) -> Config:
        return super().preferred() | {"block": 256, "strip": 4, "prefetch": 0}

    def plan(self, config: Config) -> Plan:
        gemm, tile = self.gemm, self.tile(config)
        mc, kc = evenly(gemm.m, config["block"]), evenly(gemm.k, config["depth"])
        strip = min(config["strip"], self.panels(tile))
        blocking = Blocking(
            blocks=gemm.batch * ceil_div(gemm.m, mc),
            mc=pieces(gemm.m, mc),
            kc=kc,
            passes=ceil_div(gemm.k, kc),
            work=(mc + strip * gemm.k) * tile.nr_vectors,
            next_reads=Runs(gemm.k, strip * tile.nr_vectors * self.lanes, gemm.n),
        )
        # The tiles fetch the next strip while they work through this one.
        tiles = strip * blocking.passes * ceil_div(mc, tile.mr)
        fetch = blocking.next_reads.fetched_by(tiles) if config["prefetch"] else None
        return self.assemble(gemm, config, blocking, strip=strip, fetch=fetch)
