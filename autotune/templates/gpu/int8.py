"""For int8 conv2d and dense on a GPU, a mainloop takes four neighbouring channels as one word."""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, NamedTuple

from autotune.extent import is_symbolic
from autotune.ops.convolution import Conv2d
from autotune.ops.geometry import Geometry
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
    """This says where an input's lines of channels start, in the order that the GEMM wants."""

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
        """These inputs must be packed into words first."""

    @property
    def words(self) -> int:
        """A line has this many words. Tensor cores are fed whole chunks of four."""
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
            words = Tensor((lines.total * self.words,), self.word)
            launch = self.elementwise("pack_data", ("data", "data_words"), words.size)
            temporaries = {**plan.temporaries, "data_words": words}
            plan = replace(plan, launches=(launch, *plan.launches), temporaries=temporaries)
        packing = {"words": self.words, "channels": self.channels, "rearranged": self.rearranged}
        return replace(plan, variables={**plan.variables, **packing}, flops=4 * plan.flops)


class Int8Dense(Int8Gemm[Product]):
    computes: ClassVar[type[Workload]] = Dense
    file = "gpu/dense.c.j2"

    def applies_to_symbols(self) -> bool:
        return not is_symbolic(self.workload.weight) and self.applies()

    @property
    def channels(self) -> int:
        return self.workload.sizes.k

    @cached_property
    def rearranged(self) -> dict[str, Lines]:
        _, m, n, k = self.workload.sizes
        lines = {"data": Lines(((m, k),), 1), "weight": Lines(((n, k),), 1)}
        return {} if k == 4 * self.words else lines

    @cached_property
    def matrices(self) -> Matrices:
        (_, m, n, _), k = self.workload.sizes, self.words
        data, weight = (Operand(self.buffer(name), True, k) for name in ("data", "weight"))
        constants = {weight.buffer: Tensor((n * k,), self.word)} if self.rearranged else {}
        return Matrices(self.gemm_of(1, m, n, k, **constants), data, weight, out_run=n)


class Int8Conv2d(Int8Gemm[Conv2d], ImplicitGemm[Conv2d]):
    computes: ClassVar[type[Workload]] = Conv2d

    @property
    def channels(self) -> int:
        return self.workload.group_channels

    @cached_property
    def image(self) -> Geometry:
        return self.geometry._replace(channels=self.words, is_channels_last=True)

    @cached_property
    def rearranged(self) -> dict[str, Lines]:
        g, data, weight = self.geometry, self.geometry.data_strides, self.geometry.weight_strides
        filters = (g.groups * g.filters, weight.filter), (g.taps, weight.tap)
        lines = {"weight": Lines(filters, weight.channel)}
        if not g.is_channels_last:
            groups = g.groups, g.channels * data.channel
            lines["data"] = Lines(
                ((g.batch, data.image), (g.input_pixels, 1), groups), data.channel
            )
        elif g.channels != 4 * self.words:
            lines["data"] = Lines(((g.batch * g.input_pixels * g.groups, g.channels),), 1)
        return lines

    @cached_property
    def operands(self) -> tuple[Operand, Operand]:
        filters = Operand(self.buffer("weight"), k_major=True, run=self.words)
        return self.patches(self.buffer("data")), filters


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
