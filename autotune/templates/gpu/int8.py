"""conv2d and dense of int8 on a GPU. To a core, four neighbouring channels are one element."""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, NamedTuple

from autotune.ops.convolution import Conv2d
from autotune.ops.products import Dense, Product
from autotune.ops.workload import Workload
from autotune.plan import Plan
from autotune.space import Config
from autotune.templates.gpu.dense import DenseThin
from autotune.templates.gpu.implicit import ImplicitProduct
from autotune.templates.gpu.tensor_cores import TensorTiled
from autotune.templates.gpu.tiled import Matrices, Operand, Tiled, W
from autotune.templates.gpu.tiled_registers import RegisterTiled
from autotune.templates.template import ceil_div
from autotune.tensor import Tensor


class Lines(NamedTuple):
    """Where an input's lines of channels start, in the order that the product wants them."""

    axes: tuple[tuple[int, int], ...]  # lengths and strides, outermost first
    channel_stride: int


class Words(Tiled[W]):
    """An input that is not whole words in that order is rearranged first."""

    accumulator = "int32"

    @property
    @abstractmethod
    def channels(self) -> int: ...

    @property
    @abstractmethod
    def rearranged(self) -> dict[str, Lines]:
        """By the input's name."""

    @property
    def depth(self) -> int:
        """The words of a line. Tensor cores are fed whole chunks of four."""
        multiple = 4 if self.uses_tensor_cores else 1
        return ceil_div(self.channels, 4 * multiple) * multiple

    def buffer(self, name: str) -> str:
        return f"{name}_words" if name in self.rearranged else name

    @cached_property
    def _itemsize(self) -> int:
        return 4

    def plan(self, config: Config) -> Plan:
        plan, counts = super().plan(config), {}
        for name, lines in self.rearranged.items():
            counts[name] = count = math.prod(length for length, _ in lines.axes) * self.depth
            launch = self.elementwise(f"pack_{name}", (name, self.buffer(name)), count)
            words = {self.buffer(name): Tensor((count,), "int32")}
            if name == "weight":
                plan = replace(plan, packing=(launch,), constants=words)
            else:
                temporaries = {**plan.temporaries, **words}
                plan = replace(plan, launches=(launch, *plan.launches), temporaries=temporaries)
        variables = {
            **{**plan.variables, "dtype": "float32", "depth": self.depth, "counts": counts},
            **{"channels": self.channels, "rearranged": self.rearranged},
        }
        return replace(plan, variables=variables, flops=4 * plan.flops)


class DenseWords(Words[Product]):
    computes: ClassVar[type[Workload]] = Dense
    file = "gpu/dense.c.j2"

    @property
    def channels(self) -> int:
        return self.workload.sizes.k

    @cached_property
    def rearranged(self) -> dict[str, Lines]:
        _, m, n, k = self.workload.sizes
        lines = {"data": Lines(((m, k),), 1), "weight": Lines(((n, k),), 1)}
        return {} if k == 4 * self.depth else lines

    @cached_property
    def matrices(self) -> Matrices:
        sizes = self.workload.sizes._replace(k=self.depth)
        data, weight = (Operand(self.buffer(name), True, sizes.k) for name in ("data", "weight"))
        return Matrices(sizes, data, weight, out_run=sizes.n)


class Conv2dWords(Words[Conv2d], ImplicitProduct):
    def applies(self) -> bool:
        return True

    @property
    def channels(self) -> int:
        return self.workload.group_channels

    @property
    def gathers_nhwc(self) -> bool:
        return True

    @cached_property
    def rearranged(self) -> dict[str, Lines]:
        conv, s, c = self.workload, self.workload.sizes, self.channels
        area, taps = s.height * s.width, s.kernel_height * s.kernel_width
        if conv.layout == "NCHW":
            pixels = (s.batch, s.channels * area), (area, 1), (conv.groups, c * area)
            filters = (s.filters, c * taps), (taps, 1)
            return {"data": Lines(pixels, area), "weight": Lines(filters, taps)}
        weight = {"weight": Lines(((s.filters, 1), (taps, c * s.filters)), s.filters)}
        data = {"data": Lines(((s.batch * area * conv.groups, c),), 1)}
        return weight if c == 4 * self.depth else weight | data

    @cached_property
    def operands(self) -> tuple[Operand, Operand]:
        filters = Operand(self.buffer("weight"), k_major=True, run=self.depth)
        return self.patches(self.buffer("data"), self.depth), filters


class DenseInt8(RegisterTiled[Product], DenseWords):
    name = "dense_int8.gpu"


class DenseInt8Thin(DenseWords, DenseThin):
    name = "dense_int8_thin.gpu"


class DenseInt8Mma(TensorTiled[Product], DenseWords):
    name = "dense_int8_mma.cuda"


class Conv2dInt8(RegisterTiled[Conv2d], Conv2dWords):
    name = "conv2d_int8.gpu"


class Conv2dInt8Mma(TensorTiled[Conv2d], Conv2dWords):
    name = "conv2d_int8_mma.cuda"
