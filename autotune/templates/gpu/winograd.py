"""Winograd's F(m×m, r×r) computes conv2d as α² GEMMs between transforms, where α = m+r−1."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

from autotune.extent import is_at_least, magnitude
from autotune.ops.convolution import Conv2d
from autotune.plan import Launch, Plan
from autotune.space import Config, Space, Split
from autotune.templates.gpu.direct import has_fixed_images
from autotune.templates.gpu.gemm import BlockTile, Matrices, Operand
from autotune.templates.gpu.mainloop_simt import SIDES, Side, SimtMainloop
from autotune.templates.gpu.unroll import Unrolling, unroll_knobs
from autotune.templates.template import ceil_div
from autotune.templates.winograd_matrices import transforms
from autotune.tensor import MAX_ELEMENTS, Tensor


class Winograd(SimtMainloop[Conv2d]):
    computes = Conv2d
    file = "gpu/winograd.c.j2"
    column_multiple = 1  # B has a column for each patch, and zeros up to a multiple of this.

    @property
    @abstractmethod
    def m(self) -> int:
        """One transform yields a square of outputs with this side."""

    def applies(self) -> bool:
        conv, s = self.workload, self.workload.sizes
        return (
            (conv.layout, conv.dtype, conv.groups) == ("NCHW", "float32", 1)
            and conv.precision != "exact"
            and conv.stride == conv.dilation == (1, 1)
            and 3 <= s.kernel_height == s.kernel_width <= 5  # larger ones lose too many digits
            and not any(is_at_least(t.size, MAX_ELEMENTS + 1) for t in self._scratch.values())
        )

    def applies_to_symbols(self) -> bool:
        return has_fixed_images(self.workload.geometry) and self.applies()

    @property
    def priority(self) -> int:
        return 5

    def patches(self, m: int) -> int:
        s = self.workload.sizes
        return s.batch * ceil_div(s.out_height, m) * ceil_div(s.out_width, m)

    @cached_property
    def matrices(self) -> Matrices:
        s = self.workload.sizes
        alpha = self.m + s.kernel_width - 1
        columns = ceil_div(self.patches(self.m), self.column_multiple) * self.column_multiple
        filters = Tensor((alpha * alpha, s.channels, s.filters), "float32")
        return Matrices(
            self.gemm_of(alpha * alpha, s.filters, columns, s.channels, filters=filters),
            Operand("filters", k_major=False, run=s.filters),
            Operand("patches", k_major=False, run=columns),
            out_run=columns,
            out="products",
        )

    def plan(self, config: Config) -> Plan:
        plan = super().plan(config)
        _, filters, columns, channels, *_ = self.matrices.gemm
        results = ("products", *self.workload.operands, "out")
        matrices = transforms(self.m, self.workload.sizes.kernel_width)
        return replace(
            plan,
            variables={**plan.variables, "transforms": matrices, "patches": self.patches(self.m)},
            temporaries={**plan.temporaries, **self._scratch},
            launches=(
                self.elementwise("from_data", ("data", "patches"), channels * columns),
                *plan.launches,
                self.elementwise("to_out", results, filters * columns),
            ),
        )

    def packing(self) -> tuple[Launch, ...]:
        gemm = self.matrices.gemm
        return (self.elementwise("from_weight", ("weight", "filters"), gemm.k * gemm.m),)

    @cached_property
    def _scratch(self) -> dict[str, Tensor]:
        points, filters, columns, channels, *_ = self.matrices.gemm
        return {
            "patches": Tensor((points, channels, columns), "float32"),
            "products": Tensor((points, filters, columns), "float32"),
        }


class WinogradTiled(Winograd):
    """Its tiles are sized to the hardware, and any size of image can get the larger transform."""

    name = "conv2d_winograd.gpu"
    column_multiple = 4

    @property
    def m(self) -> int:
        # With few patches, reading the transformed weights takes longer than multiplying them.
        return 4 if magnitude(self.patches(4)) >= 32 else 2


class WinogradAutoTVM(Winograd):
    name = "conv2d_nchw_winograd.cuda"

    @property
    def m(self) -> int:
        return 4 if self.workload.sizes.height % 8 == 0 else 2

    def knobs(self) -> Space:
        points, filters, patches, channels, *_ = self.matrices.gemm
        return Space(
            tile_b=_Unsplit(points, 4),
            tile_y=Split(filters, 4),  # blocks, virtual threads, threads, inner
            tile_x=Split(patches, 4),
            tile_rc=Split(channels, 2),
            **unroll_knobs(self.target, (0, 128, 1500)),
        )

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), "unroll_explicit": self.space.knobs["unroll_explicit"].values}

    def candidates(self) -> Iterator[Config]:
        sides = [[-1, *Side.of(threads, work)] for threads, work in SIDES]
        rest = {"tile_rc": [-1, 8], "auto_unroll_max_step": 1500, "unroll_explicit": 0}
        fitted = [
            self.space.nearest({"tile_b": [-1, 1, 1, 1], "tile_y": side, "tile_x": side, **rest})
            for side in sides
        ]
        for config, other in product(fitted, fitted):
            yield {**config, "tile_x": other["tile_x"]}

    def tiling(self, config: Config) -> BlockTile:
        y, x = Side(*config["tile_y"][1:]), Side(*config["tile_x"][1:])
        return self.tiling_of(y, x, config["tile_rc"][1], Unrolling.of(config))


class _Unsplit(Split):
    """This split knob has one value, which leaves the whole axis to the outermost factor."""

    def __init__(self, length: int, parts: int) -> None:
        super().__init__(length, parts)
        self.values = [[length] + [1] * (parts - 1)]

    def __contains__(self, value: object) -> bool:
        return super().__contains__(value) and value in self.values

    def steps(self, value: list[int]) -> list[list[int]]:
        return []
