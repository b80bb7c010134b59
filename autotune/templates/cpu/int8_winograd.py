"""Winograd's F(2×2, 3×3) in whole numbers, for a processor that multiplies int8 as int16.

The transformed factors fit the 16 bits that they would take anyway. With the weights' transform
doubled along each axis nothing is rounded, so the sums are exact with 4/9 of the multiplications.
"""

from functools import cached_property
from typing import Any

from autotune.ops.convolution import Conv2d
from autotune.plan import Plan
from autotune.space import Config
from autotune.templates.cpu.gemm import BlockedGemm, Blocking, Runs
from autotune.templates.cpu.microkernels import VPMADDWD, Microkernel, microkernels_for
from autotune.templates.cpu.sizes import evenly, odd, pieces, room_for
from autotune.templates.gemm import GemmSpec
from autotune.templates.template import ceil_div

_POINTS = 16
_MOST_CHANNELS = 2**31 // (4 * 9 * 128**2)  # Four times a sum must fit an int32.
_TRANSFORMS = 6  # what a point's transform costs, in multiplications, for each channel or filter
_FEWEST_SQUARES = 12  # With fewer, the GEMM waits for the weights.


class Int8Winograd(BlockedGemm[Conv2d]):
    """Each point is one problem, and each square of 2×2 outputs in the batch is a row of its A."""

    name = "conv2d_int8_winograd.cpu"
    computes = Conv2d
    accumulator = "int32"
    file = "cpu/int8_winograd.cl.j2"
    packs_words = True
    block_sizes = (12, 18, 30, 54, 96)

    def applies(self) -> bool:
        conv, s = self.workload, self.workload.sizes
        is_plain = conv.stride == conv.dilation == (1, 1) and conv.groups == 1
        is_served = is_plain and s.kernel_height == s.kernel_width == 3 and conv.is_channels_last
        return is_served and s.channels <= _MOST_CHANNELS

    def applies_to_symbols(self) -> bool:
        return self.workload.has_fixed_taps and self.applies()

    @cached_property
    def rows(self) -> list[Microkernel]:
        return [VPMADDWD]

    def facts(self) -> dict[str, Any]:
        return {}

    @cached_property
    def gemm(self) -> GemmSpec:
        s = self.workload.sizes
        squares = s.batch * ceil_div(s.out_height, 2) * ceil_div(s.out_width, 2)
        words = self.microkernel.words(s.channels)
        packed = self.packed(_POINTS * words, s.filters)
        return GemmSpec(_POINTS, squares, s.filters, words, self.types, packed)

    @property
    def priority(self) -> int:
        if microkernels_for("int8", "int8", self.target)[0] is not VPMADDWD:
            return 5  # The processor multiplies bytes as they are.
        s, squares = self.workload.sizes, self.gemm.m
        gemms = max(squares, _FEWEST_SQUARES) * s.channels * s.filters
        transforms = squares * _TRANSFORMS * (max(s.channels, 2 * self.lanes) + s.filters)
        return 20 if _POINTS * (gemms + transforms) < self.workload.flops / 2 else 5

    def preferred(self) -> Config:
        return super().preferred() | {"block": 30}

    def plan(self, config: Config) -> Plan:
        gemm, tile = self.gemm, self.tile(config)
        mc, kc = evenly(gemm.m, config["block"]), evenly(gemm.k, config["depth"])
        # Odd strides, in vectors, spread over the cache's sets.
        squares, square_stride = room_for(mc, config["block"]), ceil_div(gemm.k, self.lanes)
        input_stride, c_stride = odd(squares * square_stride), odd(squares * tile.nr_vectors)
        blocking = Blocking(
            blocks=ceil_div(gemm.m, mc),
            gemms=_POINTS,
            mc=pieces(gemm.m, mc),
            kc=kc,
            passes=_POINTS * ceil_div(gemm.k, kc),
            work=_POINTS * (input_stride + c_stride),
            next_reads=Runs(1, mc * self.workload.sizes.channels),
        )
        strides = {"square_stride": square_stride, "input_stride": input_stride}
        return self.assemble(gemm, config, blocking, c_stride=c_stride, **strides)
