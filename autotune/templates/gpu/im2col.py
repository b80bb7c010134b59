"""Transposed and deformable convolutions on a GPU keep an explicit im2col matrix, "columns".

Their GEMM is that of a 1×1 convolution which writes or reads it.
"""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from autotune.ops.convolution import Transposed
from autotune.ops.deformable import DeformableConv2d
from autotune.ops.geometry import Geometry
from autotune.ops.workload import Workload
from autotune.plan import Plan
from autotune.space import Config
from autotune.templates.gpu.direct import largest_divisor
from autotune.templates.gpu.implicit import ImplicitGemm
from autotune.templates.gpu.mainloop_mma import MmaMainloop
from autotune.templates.gpu.mainloop_simt import SimtMainloop
from autotune.tensor import Tensor


class Col2im(ImplicitGemm[Transposed]):
    """A GEMM multiplies each input pixel by every tap, and col2im adds up those of each output."""

    computes: ClassVar[type[Workload]] = Transposed
    file = "gpu/conv_transpose.c.j2"
    destination = "columns"

    @cached_property
    def geometry(self) -> Geometry:
        g = self.workload.geometry
        return g.pointwise(g.input_pixels, g.channels, g.taps * g.filters)

    def plan(self, config: Config) -> Plan:
        plan, conv = super().plan(config), self.workload
        arguments = ("columns", *conv.operands, "out")
        columns = Tensor(self.geometry.output_shape(1), conv.dtype)
        return replace(
            plan,
            temporaries={**plan.temporaries, "columns": columns},
            launches=(*plan.launches, self.elementwise("col2im", arguments, conv.output.size)),
        )


class TransposedTiled(SimtMainloop[Transposed], Col2im):
    name = "conv_transpose.gpu"


class TransposedMma(MmaMainloop[Transposed], Col2im):
    name = "conv_transpose_mma.cuda"


class DeformableIm2col(SimtMainloop[DeformableConv2d], ImplicitGemm[DeformableConv2d]):
    """One launch samples the image under every tap into an im2col matrix, and a GEMM follows."""

    name = "deformable_conv2d.gpu"
    computes = DeformableConv2d
    file = "gpu/deformable.c.j2"

    @property
    def source(self) -> str:
        return "columns"

    @cached_property
    def geometry(self) -> Geometry:
        g = self.workload.geometry
        return g.pointwise(g.output_pixels, g.channels * g.taps, g.filters)

    def plan(self, config: Config) -> Plan:
        plan, conv, g = super().plan(config), self.workload, self.geometry
        columns = Tensor((g.batch, g.groups, g.channels, g.output_pixels), conv.dtype)
        sampled = largest_divisor(conv.data[1] // conv.offset_groups, 8)  # channels, by one thread
        samplers = columns.size // sampled
        arguments = (*(name for name in conv.main_inputs if name != "weight"), "columns")
        return replace(
            plan,
            variables={**plan.variables, "sampled": sampled, "samplers": samplers},
            temporaries={**plan.temporaries, "columns": columns},
            launches=(self.elementwise("sample", arguments, samplers), *plan.launches),
        )
