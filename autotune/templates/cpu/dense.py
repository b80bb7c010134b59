"""dense and batch_matmul on a CPU. A is the data, which is read in place, and B is the weight."""

from functools import cached_property

from autotune.ops.products import BatchMatmul, Dense, Product
from autotune.plan import Plan
from autotune.space import Config
from autotune.templates.cpu.gemm import BlockedGemm, Blocking, Runs
from autotune.templates.cpu.sizes import evenly, pieces
from autotune.templates.gemm import GemmSpec
from autotune.templates.template import ceil_div


class DenseGemm(BlockedGemm[Product]):
    file = "cpu/dense.cl.j2"

    @cached_property
    def gemm(self) -> GemmSpec:
        """A layer's weight is packed once. A batch's differs in each call, so the tasks pack it."""
        s = self.workload.sizes
        constants = self.packed(s.k, s.n) if isinstance(self.workload, Dense) else {}
        return GemmSpec(*s, self.types, constants)

    def preferred(self) -> Config:
        return super().preferred() | {"block": 64 if self.gemm.constants else 256}

    def plan(self, config: Config) -> Plan:
        gemm, lanes = self.gemm, self.lanes
        mc = evenly(gemm.m, config["block"])
        kc = min(ceil_div(evenly(gemm.k, config["depth"]), lanes) * lanes, gemm.k)
        blocking = Blocking(
            blocks=gemm.batch * ceil_div(gemm.m, mc),
            mc=pieces(gemm.m, mc),
            kc=kc,
            passes=ceil_div(gemm.k, kc),
            work=(mc if gemm.constants else mc + kc) * self.tile(config).nr_vectors,
            next_reads=Runs(1, mc * gemm.k),
        )
        return self.assemble(gemm, config, blocking)


class CpuDense(DenseGemm):
    name = "dense.cpu"
    computes = Dense


class CpuBatchMatmul(DenseGemm):
    name = "batch_matmul.cpu"
    computes = BatchMatmul
