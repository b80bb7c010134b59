"""conv2d and dense of int8 on a CPU. The micro-kernel's row decides how the channels are packed."""

from functools import cached_property
from typing import Any, ClassVar

from autotune.ops.convolution import Conv2d
from autotune.ops.geometry import Dimension, Geometry
from autotune.ops.products import Dense
from autotune.ops.workload import Workload
from autotune.space import Config
from autotune.templates.cpu.gemm import F
from autotune.templates.cpu.patches import Patches


class Int8Patches(Patches[F]):
    accumulator = "int32"

    def facts(self) -> dict[str, Any]:
        return {"vnni": self.target.has_vnni}


class Int8Conv2d(Int8Patches[Conv2d]):
    name = "conv2d_int8.cpu"
    computes: ClassVar[type[Workload]] = Conv2d

    @cached_property
    def geometry(self) -> Geometry:
        conv, s = self.workload, self.workload.sizes
        sizes = (s.height, s.width), (s.out_height, s.out_width), (s.kernel_height, s.kernel_width)
        down, across = map(Dimension, *sizes, conv.stride, conv.dilation, conv.padding[:2])
        if (*sizes[2], *conv.stride) == (1, 1, 1, 1) and not any(conv.padding):  # one long row
            down, across = Dimension(), Dimension(s.height * s.width, s.height * s.width)
        counts = s.batch, conv.groups, conv.group_channels, s.filters // conv.groups
        is_last = conv.layout == "NHWC"
        return Geometry(*counts, (Dimension(), down, across), is_last, has_filters_last=is_last)


class Int8Dense(Int8Patches[Dense]):
    name = "dense_int8.cpu"
    computes: ClassVar[type[Workload]] = Dense

    @cached_property
    def geometry(self) -> Geometry:
        _, m, n, k = self.workload.sizes
        dimensions = Dimension(), Dimension(), Dimension(m, m)
        return Geometry(1, 1, k, n, dimensions, is_channels_last=True)

    def preferred(self) -> Config:
        """A block of long rows is smaller, so that it stays in a core's cache."""
        return super().preferred() | {"block": 128 if self.channels <= 768 else 64}
