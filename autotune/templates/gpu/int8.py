"""conv2d and dense of int8 on a GPU. A mainloop takes four neighbouring channels as one word."""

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
from autotune.templates.gpu.dense import DenseGemv
from autotune.templates.gpu.gemm import Matrices, Operand, TiledGemm, W
from autotune.templates.gpu.implicit import ImplicitGemm
from autotune.templates.gpu.mainloop_mma import MmaMainloop
from autotune.templates.gpu.mainloop_simt import SimtMainloop
from autotune.templates.template import ceil_div
from autotune.tensor import Tensor


class Lines(NamedTuple):
    """Where an input's lines of channels start, in the order that the GEMM wants them."""

    axes: tuple[tuple[int, int], ...]  # lengths and strides, outermost first
    channel_stride: int

    @property
    def total(self) -> int:
        return math.prod(length for length, _ in self.axes)


class Int8Gemm(TiledGemm[W]):
    """An input that is not whole words in that order is rearranged first."""

    accumulator = "int32"

    @property
    @abstractmethod
    def channels(self) -> int: ...

    @property
    @abstractmethod
    def rearranged(self) -> dict[str, Lines]:
        """The inputs that must be packed into words, by name."""

    @property
    def depth(self) -> int:
        """The words of a line. Tensor cores are fed whole chunks of four."""
        multiple = 4 if self.uses_tensor_cores else 1
        return ceil_div(self.channels, 4 * multiple) * multiple

    def buffer(self, name: str) -> str:
        return f"{name}_words" if name in self.rearranged else name

    @property
    def word(self) -> str:
        return "int32"

    def plan(self, config: Config) -> Plan:
        plan = super().plan(config)
        if lines := self.rearranged.get("data"):
            words = Tensor((lines.total * self.depth,), self.word)
            launch = self.elementwise("pack_data", ("data", "data_words"), words.size)
            temporaries = {**plan.temporaries, "data_words": words}
            plan = replace(plan, launches=(launch, *plan.launches), temporaries=temporaries)
        packing = {"depth": self.depth, "channels": self.channels, "rearranged": self.rearranged}
        return replace(plan, variables={**plan.variables, **packing}, flops=4 * plan.flops)


class Int8Dense(Int8Gemm[Product]):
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
        (_, m, n, _), k = self.workload.sizes, self.depth
        data, weight = (Operand(self.buffer(name), True, k) for name in ("data", "weight"))
        constants = {weight.buffer: Tensor((n * k,), self.word)} if self.rearranged else {}
        return Matrices(self.gemm_of(1, m, n, k, **constants), data, weight, out_run=n)


class Int8Conv2d(Int8Gemm[Conv2d], ImplicitGemm):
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


class DenseInt8(SimtMainloop[Product], Int8Dense):
    name = "dense_int8.gpu"


class DenseInt8Gemv(Int8Dense, DenseGemv):
    name = "dense_int8_thin.gpu"


class DenseInt8Mma(MmaMainloop[Product], Int8Dense):
    name = "dense_int8_mma.cuda"


class Conv2dInt8(SimtMainloop[Conv2d], Int8Conv2d):
    name = "conv2d_int8.gpu"


class Conv2dInt8Mma(MmaMainloop[Conv2d], Int8Conv2d):
    name = "conv2d_int8_mma.cuda"
