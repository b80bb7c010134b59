"""This template is AutoTVM's depthwise convolution, with the same knobs."""

import math

from autotune.space import Config, Space
from autotune.templates.gpu.direct import DirectConv2d, Stage, largest_divisor, row_threads
from autotune.templates.gpu.unroll import unroll_knobs

_TAPS_AT_ONCE = 1024


class DepthwiseNCHW(DirectConv2d):
    name = "depthwise_conv2d_nchw.cuda"

    def applies(self) -> bool:
        return self.workload.layout == "NCHW" and self.workload.is_depthwise

    @property
    def priority(self) -> int:
        return 20  # As a GEMM, a depthwise convolution would be mostly padding.

    def knobs(self) -> Space:
        return Space(**self.tile_knobs(), **unroll_knobs(self.target, [0, 256, 1500]))

    def stage(self, config: Config) -> Stage:
        """A stage holds the whole filter, unless it is too large for shared memory."""
        s = self.workload.sizes
        columns = largest_divisor(s.kernel_width, _TAPS_AT_ONCE)
        return Stage(1, largest_divisor(s.kernel_height, _TAPS_AT_ONCE / columns), columns)

    def planes(self, filters: int, stage: Stage) -> int:
        multiplier = self.workload.sizes.filters // self.workload.groups
        # A block's first filter may lie this far into those of one channel.
        offset = multiplier - math.gcd(filters, multiplier)
        return (offset + filters - 1) // multiplier + 1

    def preferred(self) -> Config:
        s = self.workload.sizes
        threads = min(256, self.target.max_threads)
        x_threads = row_threads(s.out_width, 64)
        # Down a column, neighbouring outputs share their loads and threads share no bank.
        outputs = self.workload.output.size / (512 * self.target.compute_units)
        y_each = largest_divisor(s.out_height, min(7, outputs))
        y_threads = largest_divisor(s.out_height // y_each, threads / x_threads)
        f_threads = largest_divisor(s.filters, min(64, threads / (x_threads * y_threads)))
        return {
            "tile_f": [-1, 1, f_threads, 1],
            "tile_y": [-1, 1, y_threads, y_each],
            "tile_x": [-1, 1, x_threads, 1],
            "auto_unroll_max_step": 256,
            "unroll_explicit": 0,
        }
