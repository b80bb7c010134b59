"""A separable convolution on a CPU.

A task convolves a few rows into its core's cache, and multiplies them from there. The next rows
arrive from memory meanwhile, which the depthwise half would otherwise wait for.
"""

from collections.abc import Sequence
from functools import cached_property

from autotune.extent import is_symbolic, maximum, minimum
from autotune.ops.separable import SeparableConv2d
from autotune.plan import Plan
from autotune.space import Config
from autotune.templates.cpu.depthwise import row_tiles, unrolled
from autotune.templates.cpu.gemm import BlockedGemm, Blocking, Runs
from autotune.templates.cpu.sizes import evenly, spread
from autotune.templates.gemm import GemmSpec, GemmTypes
from autotune.templates.template import ceil_div


class CpuSeparable(BlockedGemm[SeparableConv2d]):
    name = "separable_conv2d.cpu"
    computes = SeparableConv2d
    file = "cpu/separable.cl.j2"
    block_sizes = (16, 32, 64, 128, 256)
    reads_bfloat16 = ("data",)

    @cached_property
    def types(self) -> GemmTypes:
        return super().types._replace(a="float32")

    def applies(self) -> bool:
        return self.workload.data[-1] >= self.lanes

    def applies_to_symbols(self) -> bool:
        return (
            not is_symbolic(self.workload.inputs["weight"], self.workload.taps) and self.applies()
        )

    @cached_property
    def gemm(self) -> GemmSpec:
        """This is the pointwise half, whose A is what the depthwise half gives."""
        s, n = self.workload.depthwise.sizes, self.workload.filters
        m, k = s.out_height * s.out_width, s.channels
        return GemmSpec(s.batch, m, n, k, self.types, self.packed(k, n))

    def blocking_knobs(self, blocks: Sequence[int]) -> dict[str, Sequence[int]]:
        width = self.workload.depthwise.sizes.out_width
        return {"block": blocks, "depthwise_tile": row_tiles(width, self.target)}

    def preferred(self) -> Config:
        width = self.workload.depthwise.sizes.out_width
        return super().preferred() | {"block": 32, "depthwise_tile": evenly(width, 8)}

    def plan(self, config: Config) -> Plan:
        depthwise, lanes, tile = self.workload.depthwise, self.lanes, self.tile(config)
        s, cores = depthwise.sizes, self.target.compute_units
        # As many blocks as the cores can share evenly, since sharing one repeats its first half.
        blocks = ceil_div(s.out_height, maximum(config["block"] // s.out_width, 1))
        if s.batch % cores:
            blocks = minimum(ceil_div(blocks, cores) * cores, s.out_height)
        heights = [ceil_div(s.out_height, blocks), s.out_height // blocks]
        pixels, pitch = heights[0] * s.out_width, spread(s.channels)
        new_pixels = heights[0] * depthwise.stride[0] * s.width
        kc = evenly(s.channels, config["depth"])
        blocking = Blocking(
            blocks=s.batch * blocks,
            mc=[height * s.out_width for height in heights],
            kc=kc,
            passes=ceil_div(s.channels, kc),
            work=pixels * tile.nr_vectors + ceil_div(pixels * pitch, lanes),
            next_reads=Runs(
                1, new_pixels * s.channels * self.workload.inputs["data"].itemsize // 4
            ),
        )
        row = {"row_tile": config["depthwise_tile"], "unrolled_taps": unrolled(s.kernel_width)}
        return self.assemble(self.gemm, config, blocking, pitch=pitch, **row)
