"""An implicit GEMM computes a convolution, and gathers the im2col matrix as it loads."""

import math
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, NamedTuple, TypeVar

from autotune.extent import is_at_least, is_symbolic
from autotune.ops.convolution import Conv2d, Conv3d, Convolution
from autotune.ops.deformable import DeformableConv2d
from autotune.ops.geometry import Dimension, Geometry
from autotune.ops.workload import Workload
from autotune.plan import Plan
from autotune.space import Config
from autotune.templates.gpu.direct import has_fixed_images
from autotune.templates.gpu.gemm import Matrices, Operand, TiledGemm
from autotune.templates.gpu.mainloop_mma import MmaMainloop
from autotune.templates.gpu.mainloop_simt import SimtMainloop
from autotune.templates.gpu.textures import Textured
from autotune.templates.template import ceil_div
from autotune.tensor import MAX_ELEMENTS, Tensor

C = TypeVar("C", bound=Convolution | DeformableConv2d)

# In a mask of taps, those across start at this bit, and those of the other axes lie below it.
_ACROSS_BIT = 16
_LONGEST_SIDE = 15  # of a kernel that has such masks


class Axis(NamedTuple):
    """This is a dimension of the image, with its strides in the flat numbering of each kind."""

    name: str
    dimension: Dimension
    input_stride: int
    output_stride: int
    tap_stride: int
    first_bit: int  # of its taps, in the mask of those that fall on padding


def axes_of(g: Geometry) -> list[Axis]:
    """Return the axes of the image, outermost first, without leading ones of a single pixel."""
    axes: list[Axis] = []
    for number, (name, dimension) in enumerate(zip("ZYX", g.dimensions, strict=True)):
        inner = g.dimensions[number + 1 :]
        if axes or not inner or dimension != Dimension():
            inputs, outputs, taps = (math.prod(d[field] for d in inner) for field in range(3))
            bit = sum(axis.dimension.taps for axis in axes) if inner else _ACROSS_BIT
            axes.append(Axis(name, dimension, inputs, outputs, taps, bit))
    return axes


class ImplicitGemm(TiledGemm[C]):
    """Each group is one GEMM of the batch. K runs over the taps, and within each over the channels.

    The pixels are M and the filters N if the channels are last, and otherwise the reverse.
    """

    file = "gpu/implicit.c.j2"
    destination: ClassVar[str] = "out"

    @property
    def source(self) -> str:
        return "data"

    @property
    def geometry(self) -> Geometry:
        """The GEMM computes this forward convolution, from `source` to `destination`."""
        return self.workload.geometry

    @property
    def image(self) -> Geometry:
        """The patches are gathered as for this convolution, which differs if `source` is copied."""
        return self.geometry

    def applies(self) -> bool:
        return self.image.is_channels_last or not self.uses_tensor_cores

    def applies_to_symbols(self) -> bool:
        return has_fixed_images(self.workload.geometry) and self.applies()

    def patches(self, buffer: str) -> Operand:
        g = self.image
        padded = any(d.before or d.reach > d.inputs for d in g.dimensions)
        # Each of the two parts of a gathered index must fit into 32 bits. With a symbolic batch,
        # the call has checked the data's size, so an index beyond that is padding and is not read.
        area = math.prod(max(d.reach, d.before + d.inputs) for d in g.dimensions)
        images = 1 if is_symbolic(g.batch) else g.batch
        fits = images * area * g.groups * g.channels <= MAX_ELEMENTS
        sides = [axis.dimension.taps for axis in axes_of(g)]
        gathered = fits and 1 < max(sides) <= _LONGEST_SIDE and sum(sides[:-1]) <= _ACROSS_BIT
        if self.uses_tensor_cores and g.channels * self._itemsize % 16:
            gathered = False  # Copies of single elements would make the masks anew at every step.
        if g.is_channels_last:
            return Operand(buffer, True, g.channels, padded, gathered)
        is_pointwise = g.input_pixels == g.output_pixels and not padded
        return Operand(buffer, False, g.input_pixels if is_pointwise else 1, padded, gathered)

    @cached_property
    def operands(self) -> tuple[Operand, Operand]:
        """These are the patches and the filters, in that order."""
        g, patches = self.image, self.patches(self.source)
        if self.uses_tensor_cores:
            return patches, Operand("packed", k_major=True, run=g.taps * g.channels)
        buffer = "weight" if g.has_filters_last else "packed"
        return patches, Operand(buffer, k_major=False, run=g.filters)

    @cached_property
    def matrices(self) -> Matrices:
        g, (patches, filters) = self.geometry, self.operands
        k, pixels = g.taps * self.image.channels, g.batch * g.output_pixels
        constants = {}
        if filters.buffer != "weight":
            constants[filters.buffer] = Tensor((g.groups * g.filters * k,), self.word)
        if g.is_channels_last:
            gemm = self.gemm_of(g.groups, pixels, g.filters, k, **constants)
            return Matrices(gemm, patches, filters, g.filters, self.destination)
        gemm = self.gemm_of(g.groups, g.filters, pixels, k, **constants)
        return Matrices(gemm, filters, patches, g.output_pixels, self.destination)

    def plan(self, config: Config) -> Plan:
        plan = super().plan(config)
        variables = {"g": self.geometry, "image": self.image, "axes": axes_of(self.geometry)}
        return replace(plan, variables={**plan.variables, **variables})


class Conv2dImplicit(Textured[Conv2d], ImplicitGemm[Conv2d]):
    name = "conv2d_implicit.gpu"
    computes = Conv2d

    def applies(self) -> bool:
        return not self.workload.is_depthwise

    @property
    def priority(self) -> int:
        return 15


class Conv2dMma(MmaMainloop[Conv2d], ImplicitGemm[Conv2d]):
    """Tensor cores are fed whole chunks of channels. Any other image is copied into that form."""

    computes: ClassVar[type[Workload]] = Conv2d
    layout: ClassVar[str]

    def applies(self) -> bool:
        conv, copy = self.workload, self._copy
        fits = copy is None or not is_at_least(copy.size, MAX_ELEMENTS + 1)
        return conv.layout == self.layout and not conv.is_depthwise and fits and super().applies()

    @cached_property
    def image(self) -> Geometry:
        channels = ceil_div(self.geometry.channels, self.chunk) * self.chunk
        return self.geometry._replace(channels=channels, is_channels_last=True)

    @property
    def source(self) -> str:
        return "data" if self._copy is None else "image"

    def plan(self, config: Config) -> Plan:
        plan = super().plan(config)
        if self._copy is None:
            return plan
        copy = self.elementwise("to_nhwc", ("data", "image"), self._copy.size // self.chunk)
        temporaries = {**plan.temporaries, "image": self._copy}
        return replace(plan, launches=(copy, *plan.launches), temporaries=temporaries)

    @cached_property
    def _copy(self) -> Tensor | None:
        if self.image == self.geometry:
            return None
        return Tensor((self.image.batch * self.image.data_strides.image,), self.workload.dtype)


class Conv2dNhwcMma(Conv2dMma):
    name = "conv2d_nhwc_mma.cuda"
    layout = "NHWC"


class Conv2dNchwMma(Conv2dMma):
    name = "conv2d_nchw_mma.cuda"
    layout = "NCHW"


class Conv3dImplicit(SimtMainloop[Conv3d], ImplicitGemm[Conv3d]):
    name = "conv3d_implicit.gpu"
    computes = Conv3d


class Conv3dMma(MmaMainloop[Conv3d], ImplicitGemm[Conv3d]):
    name = "conv3d_ndhwc_mma.cuda"
    computes = Conv3d
