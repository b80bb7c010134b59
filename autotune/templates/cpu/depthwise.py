"""Depthwise convolution on a CPU: one launch, which reads and writes the caller's layout."""

from functools import cached_property

from autotune.ops.convolution import Conv2d
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.vector import (
    PREFETCH_DISTANCES,
    ceil_div,
    even_size,
    lanes_within,
    launch_tasks,
)
from autotune.templates.template import Template

_MOST_UNROLLED_TAPS = 15


class CpuDepthwise(Template[Conv2d]):
    """Vectors lie on the innermost axis, and a tile of them on the next one out."""

    name = "depthwise_conv2d.cpu"
    key = "cpu"
    computes = Conv2d

    def applies(self) -> bool:
        return self.workload.is_depthwise and self.workload.dtype == "float32"

    @property
    def priority(self) -> int:
        return 30

    @cached_property
    def _axes(self) -> tuple[int, int, int]:
        """The output's extents: of all the outer axes, of the tiles' and of the vectors'."""
        batch, outer, tiled, innermost = self.workload.output.shape
        return batch * outer, tiled, innermost

    def knobs(self) -> Space:
        # Sixteen lanes come with 32 registers, fewer with 16.
        tiles = (1, 2, 4, 6, 8, 10, 14)[: 7 if self.target.vector_width == 16 else 5]
        return Space(
            tile=[even_size(self._axes[1], tile) for tile in tiles], prefetch=PREFETCH_DISTANCES
        )

    def preferred(self) -> Config:
        return {"tile": even_size(self._axes[1], 8), "prefetch": 256}

    def lay_out(self, config: Config) -> Plan:
        workload, s, tile = self.workload, self.workload.sizes, config["tile"]
        outer, tiled, innermost = self._axes
        if workload.layout == "NCHW":  # a row may be shorter than its vector
            lanes, taps = lanes_within(max(4, 2 * innermost - 1), self.target), s.kernel_height
        else:
            lanes, taps = lanes_within(innermost, self.target), s.kernel_width
        tasks = outer * ceil_div(tiled, tile)
        computed = tasks * tile * ceil_div(innermost, lanes) * lanes
        constants = {
            "workload": workload,
            "lanes": lanes,
            "tile": tile,
            "unrolled_taps": taps if taps <= _MOST_UNROLLED_TAPS else 1,
            "ahead": config["prefetch"],
        }
        return Plan(
            f"cpu/depthwise_{workload.layout.lower()}.cl.j2",
            constants,
            (launch_tasks("depthwise", (*workload.inputs, "out"), tasks, self.target),),
            tile=tile * innermost,
            registers=tile * lanes,
            traffic=workload.bytes,
            flops=2 * computed * s.kernel_height * s.kernel_width,
        )
