"""For dense and batch_matmul on a GPU, A is the data, B is the weight, and both lie along K."""

from functools import cached_property
from typing import ClassVar

from autotune.extent import is_symbolic
from autotune.ops.products import BatchMatmul, Dense, Product
from autotune.ops.workload import Workload
from autotune.templates.gpu.gemm import Matrices, Operand, TiledGemm
from autotune.templates.gpu.mainloop_gemv import GemvMainloop
from autotune.templates.gpu.mainloop_mma import MmaMainloop
from autotune.templates.gpu.mainloop_simt import SimtMainloop
from autotune.templates.gpu.textures import Textured


class DenseGemm(TiledGemm[Product]):
    file = "gpu/dense.c.j2"

    def applies_to_symbols(self) -> bool:
        return self.applies()

    @cached_property
    def matrices(self) -> Matrices:
        sizes = self.workload.sizes
        data = Operand("data", k_major=True, run=sizes.k)
        return Matrices(self.gemm_of(*sizes), data, data._replace(buffer="weight"), out_run=sizes.n)


class DenseTiled(Textured[Product], DenseGemm):
    name = "dense_tiled.gpu"
    computes: ClassVar[type[Workload]] = Dense


class DenseMma(MmaMainloop[Product], DenseGemm):
    name = "dense_mma.cuda"
    computes: ClassVar[type[Workload]] = Dense


class DenseGemv(GemvMainloop[Product], DenseGemm):
    name = "dense_thin.gpu"
    computes: ClassVar[type[Workload]] = Dense

    def applies(self) -> bool:
        sizes = self.workload.sizes
        return is_symbolic(sizes.m, sizes.n) or self._short_side <= 32

    @property
    def priority(self) -> int:
        # It ranks above tensor cores while it keeps up with memory, then only above plain tiles.
        return 25 if self._short_side <= 2 else 15 if self._short_side <= 8 else 5

    @property
    def _short_side(self) -> int:
        return min(self.workload.sizes.m, self.workload.sizes.n)


class BatchMatmulTiled(SimtMainloop[Product], DenseGemm):
    name = "batch_matmul_tiled.gpu"
    computes = BatchMatmul


class BatchMatmulMma(DenseMma):
    name = "batch_matmul_mma.cuda"
    computes = BatchMatmul


class BatchMatmulGemv(DenseGemv):
    name = "batch_matmul_thin.gpu"
    computes = BatchMatmul
