"""2D depthwise convolution on a CPU is one launch, which reads and writes the caller's layout."""

import math
from dataclasses import replace
from functools import cached_property

from autotune.extent import is_symbolic
from autotune.ops.convolution import Conv2d
from autotune.plan import Launch, Plan
from autotune.space import Config, Space
from autotune.target import Target
from autotune.templates.cpu.prelude import PREFETCH_DISTANCES, lanes_within, launch_tasks
from autotune.templates.cpu.sizes import evenly
from autotune.templates.template import Template, ceil_div
from autotune.tensor import Tensor

_MOST_UNROLLED_TAPS = 32
_EXACT_TAPS = 2**24 // 128**2  # A float holds any sum of so many products of int8.


def row_tiles(length: int, target: Target) -> list[int]:
    """Return the tiles that suit an axis. The longest ones need 32 registers."""
    tiles = (1, 2, 4, 6, 8, 10, 14) if target.vector_registers == 32 else (1, 2, 4, 6, 8)
    return [evenly(length, tile) for tile in tiles]


def unrolled(taps: int) -> int:
    return taps if taps <= _MOST_UNROLLED_TAPS else 1


class CpuDepthwise(Template[Conv2d]):
    """Vectors lie on the innermost axis, and a tile of them on the next one out."""

    name = "depthwise_conv2d.cpu"
    key = "cpu"
    computes = Conv2d
    reads_bfloat16 = ("data",)

    def applies(self) -> bool:
        conv = self.workload
        is_readable = conv.is_channels_last or "data" not in conv.narrow
        return conv.is_depthwise and conv.dtype == "float32" and is_readable

    def applies_to_symbols(self) -> bool:
        conv = self.workload
        is_served = conv.is_channels_last or not is_symbolic(conv.geometry.dimensions)
        return conv.has_fixed_taps and is_served and self.applies()

    @property
    def priority(self) -> int:
        return 30

    @cached_property
    def _conv(self) -> Conv2d:
        """An NCHW image of one column is treated as one row, which fills the vectors."""
        conv, s = self.workload, self.workload.sizes
        if conv.layout != "NCHW" or max(s.width, s.kernel_width, s.out_width) > 1:
            return conv
        top, left, bottom, right = conv.padding
        return replace(
            conv,
            data=(s.batch, s.channels, 1, s.height),
            weight=(s.filters, 1, 1, s.kernel_height),
            stride=conv.stride[::-1],
            padding=(left, top, right, bottom),
            dilation=conv.dilation[::-1],
        )

    @cached_property
    def _axes(self) -> tuple[int, int, int]:
        """These are the output's extents: of all the outer axes, the tiles' and the vectors'."""
        batch, outer, tiled, innermost = self._conv.output.shape
        return batch * outer, tiled, innermost

    def knobs(self) -> Space:
        skips_most = max(self.workload.stride) > 4  # of what prefetching would bring in
        return Space(
            tile=row_tiles(self._axes[1], self.target),
            prefetch=(0,) if skips_most else PREFETCH_DISTANCES,
        )

    def preferred(self) -> Config:
        s, (_, tiled, innermost) = self.workload.sizes, self._axes
        # A small filter waits for memory, and low tiles read long rows more nearly in order.
        is_small = s.kernel_height * s.kernel_width <= 9
        long_rows = innermost * math.prod(self.workload.stride) >= 96
        return {"tile": evenly(tiled, 4 if is_small and long_rows else 8), "prefetch": 256}

    def plan(self, config: Config) -> Plan:
        workload, s, tile = self._conv, self._conv.sizes, config["tile"]
        outer, tiled, innermost = self._axes
        if workload.layout == "NCHW":  # A row may be shorter than its vector.
            lanes, taps = lanes_within(max(4, 2 * innermost - 1), self.target), s.kernel_height
        else:
            lanes, taps = lanes_within(innermost, self.target), s.kernel_width
        tasks = outer * ceil_div(tiled, tile)
        computed = tasks * tile * ceil_div(innermost, lanes) * lanes
        variables = {
            "workload": workload,
            "lanes": lanes,
            "tile": tile,
            "unrolled_taps": unrolled(taps),
            "ahead": config["prefetch"],
        }
        return Plan(
            f"cpu/depthwise_{workload.layout.lower()}.cl.j2",
            variables,
            (launch_tasks("depthwise", (*workload.inputs, "out"), tasks, self.target),),
            tile=tile * innermost,
            registers=tile * lanes,
            traffic=workload.bytes,
            flops=2 * computed * workload.group_channels * s.kernel_height * s.kernel_width,
        )


class Int8Depthwise(CpuDepthwise):
    """A group has no channels to pack into a word, so each lane multiplies in float32."""

    name = "depthwise_conv2d_int8.cpu"
    accumulator = "int32"

    def applies(self) -> bool:
        return self.workload.is_depthwise and self.workload.geometry.taps <= _EXACT_TAPS

    def preferred(self) -> Config:
        """Bytes do not wait for memory, and a long tile converts fewer of them twice."""
        return {"tile": evenly(self._axes[1], 8), "prefetch": 0}

    def plan(self, config: Config) -> Plan:
        """The weight is packed as floats, which the kernel takes in its place."""
        plan = super().plan(config)
        [launch] = plan.launches
        return replace(
            plan,
            launches=(replace(launch, arguments=("data", "packed", *launch.arguments[2:])),),
            packing=(Launch("pack", ("weight", "packed"), (1, 1, 1)),),
            constants={"packed": Tensor(self.workload.weight, "float32")},
        )


class CpuSmallGroups(CpuDepthwise):
    """A vector holds several groups, where a GEMM would give it just one."""

    name = "conv2d_small_groups.cpu"

    def applies(self) -> bool:
        conv, s = self.workload, self.workload.sizes
        lanes = lanes_within(s.filters, self.target)
        return (
            (conv.layout, conv.dtype, s.filters) == ("NHWC", "float32", s.channels)
            and conv.group_channels in (2, 4, 8)
            and conv.group_channels < lanes
        )

    @property
    def priority(self) -> int:
        """Groups of 8 half fill a GEMM's vectors, which is mostly faster than the shuffles."""
        return 30 if self.workload.group_channels <= 4 else 5
