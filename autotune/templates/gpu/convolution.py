"""Convolutions on a GPU that have a `Geometry`, around a product that gathers as it loads."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from autotune.ops.convolution_nd import Conv3d, Convolution, Transposed
from autotune.ops.deformable import DeformableConv2d
from autotune.ops.geometry import Geometry
from autotune.ops.products import ProductSizes
from autotune.ops.workload import Workload
from autotune.plan import Plan
from autotune.space import Config
from autotune.templates.gpu.direct import largest_divisor
from autotune.templates.gpu.tensor_cores import TensorTiled
from autotune.templates.gpu.tiled import Matrices, Operand, Tiled, W
from autotune.templates.gpu.tiled_registers import RegisterTiled
from autotune.tensor import Tensor


class Gathering(Tiled[W]):
    """One product per group. k runs over the taps, and within each over the channels."""

    file = "gpu/convolution.c.j2"
    source: ClassVar[str] = "data"
    destination: ClassVar[str] = "out"

    @property
    @abstractmethod
    def product(self) -> Geometry:
        """The forward convolution from `source` to `destination`."""

    def applies(self) -> bool:
        return self.product.is_channels_last or not self.uses_tensor_cores

    @cached_property
    def matrices(self) -> Matrices:
        g = self.product
        k, pixels = g.taps * g.channels, g.batch * g.output_pixels
        filters = Operand(
            "packed", self.uses_tensor_cores, k if self.uses_tensor_cores else g.filters
        )
        padded = any(
            d.before or (d.outputs - 1) * d.stride + (d.taps - 1) * d.dilation >= d.inputs
            for d in g.dimensions
        )
        if g.is_channels_last:
            patches = Operand(self.source, k_major=True, run=g.channels, padded=padded)
            sizes = ProductSizes(g.groups, pixels, g.filters, k)
            return Matrices(sizes, patches, filters, g.filters, self.destination)
        run = g.input_pixels if g.input_pixels == g.output_pixels and not padded else 1
        patches = Operand(self.source, k_major=False, run=run, padded=padded)
        sizes = ProductSizes(g.groups, g.filters, pixels, k)
        return Matrices(sizes, filters, patches, g.output_pixels, self.destination)

    def plan(self, config: Config) -> Plan:
        plan, g = super().plan(config), self.product
        packed = Tensor((g.groups, g.filters, self.matrices.sizes.k), plan.variables["dtype"])
        return replace(
            plan,
            variables={**plan.variables, "g": g},
            constants={"packed": packed},
            packing=(self.elementwise("pack", ("weight", "packed"), packed.size),),
        )


class Implicit3d(Gathering[Convolution]):
    computes: ClassVar[type[Workload]] = Conv3d

    @property
    def product(self) -> Geometry:
        return self.workload.geometry


class Conv3dImplicit(RegisterTiled[Convolution], Implicit3d):
    name = "conv3d_implicit.gpu"


class Conv3dMma(TensorTiled[Convolution], Implicit3d):
    name = "conv3d_ndhwc_mma.cuda"


class Scattering(Gathering[Convolution]):
    """Each input pixel times every tap, and then a launch that adds up those of each output."""

    computes: ClassVar[type[Workload]] = Transposed
    file = "gpu/conv_transpose.c.j2"
    destination = "columns"

    @cached_property
    def product(self) -> Geometry:
        g = self.workload.geometry
        return g.pointwise(g.input_pixels, g.channels, g.taps * g.filters)

    def plan(self, config: Config) -> Plan:
        plan, conv = super().plan(config), self.workload
        arguments = ("columns", *conv.operands, "out")
        columns = Tensor(self.product.output_shape(1), conv.dtype)
        return replace(
            plan,
            temporaries={**plan.temporaries, "columns": columns},
            launches=(*plan.launches, self.elementwise("add_taps", arguments, conv.output.size)),
        )


class TransposedTiled(RegisterTiled[Convolution], Scattering):
    name = "conv_transpose.gpu"


class TransposedMma(TensorTiled[Convolution], Scattering):
    name = "conv_transpose_mma.cuda"


class Sampling(Gathering[DeformableConv2d]):
    """A launch that samples the image under every tap, and then a plain product."""

    computes: ClassVar[type[Workload]] = DeformableConv2d
    file = "gpu/deformable.c.j2"
    source = "columns"

    @cached_property
    def product(self) -> Geometry:
        g = self.workload.geometry
        return g.pointwise(g.output_pixels, g.channels * g.taps, g.filters)

    def plan(self, config: Config) -> Plan:
        plan, conv, g = super().plan(config), self.workload, self.product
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


class DeformableTiled(RegisterTiled[DeformableConv2d], Sampling):
    name = "deformable_conv2d.gpu"
