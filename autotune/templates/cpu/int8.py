"""conv2d and dense of int8 on a CPU. A lane holds a word of neighbouring channels.

With VNNI that is four bytes. Elsewhere it is two int16, since the instruction that multiplies
bytes there saturates.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from autotune.ops.convolution import Conv2d
from autotune.ops.geometry import Dimension, Geometry
from autotune.ops.products import Dense
from autotune.ops.workload import Workload
from autotune.plan import Plan
from autotune.space import Config
from autotune.templates.cpu.core import F, Tile
from autotune.templates.cpu.dense_thin import ThinDense
from autotune.templates.cpu.patches import Patches
from autotune.templates.template import ceil_div, require_at_most


class Int8Patches(Patches[F]):
    file = "cpu/int8.cl.j2"
    accumulator = "int32"

    def applies(self) -> bool:
        return True

    def facts(self) -> dict[str, Any]:
        return {"vnni": self.target.has_vnni}

    @property
    def per_word(self) -> int:
        return 4 if self.target.has_vnni else 2

    @property
    def channels(self) -> int:
        return ceil_div(self.geometry.channels, self.per_word)

    @property
    def k(self) -> int:
        """With VNNI a panel ends on the values that its sums start from."""
        return super().k + self.target.has_vnni

    def tile(self, config: Config) -> Tile:
        tile, products = super().tile(config), not self.target.has_vnni
        require_at_most("vector registers", tile.registers + products, 16 * self._banks)
        return tile

    def plan(self, config: Config) -> Plan:
        plan = super().plan(config)
        variables = {**plan.variables, "per_word": self.per_word}
        return replace(plan, variables=variables, flops=plan.flops * self.per_word)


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
        """A block's rows are to stay in a core's cache."""
        return super().preferred() | {"block": 128 if self.channels <= 768 else 64}


class Int8ThinDense(ThinDense):
    """It waits for the weights, so VNNI would gain nothing."""

    name = "dense_int8_thin.cpu"
    file = "cpu/dense_int8_thin.cl.j2"
    accumulator = "int32"

    def applies(self) -> bool:
        return self.is_thin and self.workload.sizes.k >= 2 * self.target.vector_width
