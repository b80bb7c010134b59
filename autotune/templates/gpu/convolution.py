"""Convolutions on a GPU that have a `Geometry`, as an implicit GEMM."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from autotune.ops.convolution import Conv3d, Convolution, Transposed
from autotune.ops.deformable import DeformableConv2d
from autotune.ops.geometry import Geometry
from autotune.ops.workload import Workload
from autotune.plan import Plan
from autotune.space import Config
from autotune.templates.gpu.direct import largest_divisor
from autotune.templates.gpu.gemm import Matrices, Operand, TiledGemm, W
from autotune.templates.gpu.mainloop_mma import MmaMainloop
from autotune.templates.gpu.mainloop_simt import SimtMainloop
from autotune.tensor import Tensor


class ImplicitGemmNd(TiledGemm[W]):
    """Each group is one problem. k runs over the taps, and within each over the channels."""

    file = "gpu/convolution.c.j2"
    source: ClassVar[str] = "data"
    destination: ClassVar[str] = "out"

    @property
    @abstractmethod
    def forward(self) -> Geometry:
        """The forward convolution from `source` to `destination`."""

    def applies(self) -> bool:
        return self.forward.is_channels_last or not self.uses_tensor_cores

    @cached_property
    def matrices(self) -> Matrices:
        g = self.forward
        k, pixels = g.taps * g.channels, g.batch * g.output_pixels
        filters = Operand(
            "packed", self.uses_tensor_cores, k if self.uses_tensor_cores else g.filters
        )
        packed = Tensor((g.groups, g.filters, k), self.word)
        padded = any(
            d.before or (d.outputs - 1) * d.stride + (d.taps - 1) * d.dilation >= d.inputs
            for d in g.dimensions
        )
        if g.is_channels_last:
            patches = Operand(self.source, k_major=True, run=g.channels, padded=padded)
            gemm = self.gemm_of(g.groups, pixels, g.filters, k, packed=packed)
            return Matrices(gemm, patches, filters, g.filters, self.destination)
        run = g.input_pixels if g.input_pixels == g.output_pixels and not padded else 1
        patches = Operand(self.source, k_major=False, run=run, padded=padded)
        gemm = self.gemm_of(g.groups, g.filters, pixels, k, packed=packed)
        return Matrices(gemm, filters, patches, g.output_pixels, self.destination)

    def plan(self, config: Config) -> Plan:
        plan = super().plan(config)
        return replace(plan, variables={**plan.variables, "g": self.forward})


class Implicit3d(ImplicitGemmNd[Convolution]):
    computes: ClassVar[type[Workload]] = Conv3d

    @property
    def forward(self) -> Geometry:
        return self.workload.geometry


class Conv3dImplicit(SimtMainloop[Convolution], Implicit3d):
    name = "conv3d_implicit.gpu"


class Conv3dMma(MmaMainloop[Convolution], Implicit3d):
    name = "conv3d_ndhwc_mma.cuda"


class Col2im(ImplicitGemmNd[Convolution]):
    """A GEMM multiplies each input pixel by every tap, and col2im adds up those of each output."""

    computes: ClassVar[type[Workload]] = Transposed
    file = "gpu/conv_transpose.c.j2"
    destination = "columns"

    @cached_property
    def forward(self) -> Geometry:
        g = self.workload.geometry
        return g.pointwise(g.input_pixels, g.channels, g.taps * g.filters)

    def plan(self, config: Config) -> Plan:
        plan, conv = super().plan(config), self.workload
        arguments = ("columns", *conv.operands, "out")
        columns = Tensor(self.forward.output_shape(1), conv.dtype)
        return replace(
            plan,
            temporaries={**plan.temporaries, "columns": columns},
            launches=(*plan.launches, self.elementwise("col2im", arguments, conv.output.size)),
        )


class TransposedTiled(SimtMainloop[Convolution], Col2im):
    name = "conv_transpose.gpu"


class TransposedMma(MmaMainloop[Convolution], Col2im):
    name = "conv_transpose_mma.cuda"


class DeformableIm2col(ImplicitGemmNd[DeformableConv2d]):
    """One launch samples the image under every tap into an im2col matrix, and a GEMM follows."""

    computes: ClassVar[type[Workload]] = DeformableConv2d
    file = "gpu/deformable.c.j2"
    source = "columns"

    @cached_property
    def forward(self) -> Geometry:
        g = self.workload.geometry
        return g.pointwise(g.output_pixels, g.channels * g.taps, g.filters)

    def plan(self, config: Config) -> Plan:
        plan, conv, g = super().plan(config), self.workload, self.forward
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


class DeformableTiled(SimtMainloop[DeformableConv2d], DeformableIm2col):
    name = "deformable_conv2d.gpu"
