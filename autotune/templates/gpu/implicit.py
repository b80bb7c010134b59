"""conv2d as an implicit GEMM, which gathers its im2col matrix from the image as it loads."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from autotune.ops.convolution import Conv2d
from autotune.plan import Plan
from autotune.space import Config
from autotune.templates.gpu.gemm import Matrices, Operand, TiledGemm
from autotune.templates.gpu.mainloop_mma import MmaMainloop
from autotune.templates.gpu.textures import Textured
from autotune.templates.template import MAX_ELEMENTS, ceil_div
from autotune.tensor import Tensor

_MASK_BITS = 15  # for a filter's rows, and as many for its columns


class ImplicitGemm(TiledGemm[Conv2d]):
    """Each group is one problem. k runs over the taps, and within each over the channels."""

    computes = Conv2d
    file = "gpu/implicit.c.j2"

    def applies(self) -> bool:
        return not self.workload.is_depthwise

    @property
    def depth(self) -> int:
        """The values of k in one tap: a group's channels, and any zeros that follow them."""
        return self.workload.group_channels

    @property
    def gathers_nhwc(self) -> bool:
        """Whether the patches come from an image whose channels are innermost."""
        return self.workload.layout == "NHWC"

    def patches(self, buffer: str, run: int) -> Operand:
        conv, s = self.workload, self.workload.sizes
        top, left, bottom, right = conv.padding
        area = (top + s.height + bottom) * (left + s.width + right)
        fits = s.batch * area * conv.groups * self.depth <= MAX_ELEMENTS  # both parts of an index
        gathered = fits and 1 < max(s.kernel_height, s.kernel_width) <= _MASK_BITS
        return Operand(buffer, self.gathers_nhwc, run, any(conv.padding), gathered)

    @cached_property
    def operands(self) -> tuple[Operand, Operand]:
        """These are the patches and the filters, in that order."""
        conv, s = self.workload, self.workload.sizes
        padded, count = any(conv.padding), s.filters // conv.groups
        if conv.layout == "NHWC":  # whose weights are in this order already
            return self.patches("data", self.depth), Operand("weight", k_major=False, run=count)
        pointwise = (s.kernel_height, s.kernel_width) == conv.stride == (1, 1) and not padded
        run = s.out_height * s.out_width if pointwise else 1
        return self.patches("data", run), Operand("packed", k_major=False, run=count)

    @cached_property
    def matrices(self) -> Matrices:
        conv, s, (patches, filters) = self.workload, self.workload.sizes, self.operands
        image, k = s.out_height * s.out_width, s.kernel_height * s.kernel_width * self.depth
        count, pixels = s.filters // conv.groups, s.batch * image
        constants = {}
        if filters.buffer != "weight":
            constants[filters.buffer] = Tensor((s.filters * k,), self.word)
        if conv.layout == "NHWC":
            gemm = self.gemm_of(conv.groups, pixels, count, k, **constants)
            return Matrices(gemm, patches, filters, count)
        gemm = self.gemm_of(conv.groups, count, pixels, k, **constants)
        return Matrices(gemm, filters, patches, image)

    def plan(self, config: Config) -> Plan:
        plan = super().plan(config)
        variables = {**plan.variables, "depth": self.depth, "gathers_nhwc": self.gathers_nhwc}
        return replace(plan, variables=variables)


class Conv2dImplicit(Textured[Conv2d], ImplicitGemm):
    name = "conv2d_implicit.gpu"

    @property
    def priority(self) -> int:
        return 15


class Conv2dMma(MmaMainloop[Conv2d], ImplicitGemm):
    """Tensor cores are fed whole chunks of channels. Any other image is rearranged first."""

    layout: ClassVar[str]

    def applies(self) -> bool:
        fits = self._image is None or self._image.size <= MAX_ELEMENTS
        return self.workload.layout == self.layout and fits and super().applies()

    @property
    def depth(self) -> int:
        return ceil_div(self.workload.group_channels, self.chunk) * self.chunk

    @property
    def gathers_nhwc(self) -> bool:
        return True

    @cached_property
    def operands(self) -> tuple[Operand, Operand]:
        patches = self.patches("image" if self._image else "data", self.depth)
        return patches, Operand("packed", k_major=True, run=self.depth)

    def plan(self, config: Config) -> Plan:
        plan = super().plan(config)
        if self._image is None:
            return plan
        rearrange = self.elementwise("to_nhwc", ("data", "image"), self._image.size // self.chunk)
        temporaries = {**plan.temporaries, "image": self._image}
        return replace(plan, launches=(rearrange, *plan.launches), temporaries=temporaries)

    @cached_property
    def _image(self) -> Tensor | None:
        conv, s = self.workload, self.workload.sizes
        if conv.layout == "NHWC" and self.depth == conv.group_channels:
            return None
        return Tensor((s.batch, s.height, s.width, conv.groups * self.depth), conv.dtype)


class Conv2dNhwcMma(Conv2dMma):
    name = "conv2d_nhwc_mma.cuda"
    layout = "NHWC"


class Conv2dNchwMma(Conv2dMma):
    name = "conv2d_nchw_mma.cuda"
    layout = "NCHW"
