"""GEMV on a CPU: dense and batch_matmul with a few rows.

Their time goes on reading the weight, so it is read in place, several rows at once, and each lane
adds up its own part of K.
"""

from functools import cached_property

from autotune.extent import is_at_least, is_symbolic
from autotune.ops.products import BatchMatmul, Dense, Product
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.microkernels import Microkernel, microkernels_for
from autotune.templates.cpu.prelude import PREFETCH_DISTANCES, lanes_within, launch_tasks
from autotune.templates.template import Template, ceil_div, require_at_most

FEW_ROWS, _MOST_ROWS = 4, 6  # It is the default for the first, and takes up to the second.


class Gemv(Template[Product]):
    key = "cpu"
    file = "cpu/gemv.cl.j2"

    @cached_property
    def rows(self) -> list[Microkernel]:
        """A GEMV takes only its types and its multiply-add from a row.

        It has no zero-point compensation. It waits for the weight, so VNNI would gain nothing.
        """
        dtype = self.workload.dtype
        return [row for row in microkernels_for(dtype, dtype, self.target) if not row.a_offset]

    def applies(self) -> bool:
        s = self.workload.sizes
        if not self.rows or is_at_least(s.m, _MOST_ROWS + 1):
            return False
        k_pack = self.rows[0].k_pack
        return k_pack == 1 or is_at_least(s.k, k_pack * self.target.vector_width)

    applies_to_symbols = applies

    @property
    def priority(self) -> int:
        """Folding the lanes of each sum takes too long where K is short."""
        s = self.workload.sizes
        return 20 if s.m <= FEW_ROWS and s.k >= 8 * self.target.vector_width else 5

    def knobs(self) -> Space:
        streams = [n for n in (1, 2, 3, 4, 6, 8, 12) if n <= self.workload.sizes.n]
        return Space(streams=streams, prefetch=PREFETCH_DISTANCES)

    def preferred(self) -> Config:
        return {"streams": 8, "prefetch": 0}

    def plan(self, config: Config) -> Plan:
        s, streams = self.workload.sizes, config["streams"]
        lanes = self.target.vector_width if is_symbolic(s.k) else lanes_within(s.k, self.target)
        registers = self.target.vector_registers
        mr = max(1, min(4, (registers - 1) // (streams + 1))) if is_symbolic(s.m) else s.m
        require_at_most("vector registers", mr * (streams + 1) + 1, registers)
        tasks = s.batch * ceil_div(s.n, streams)
        arguments = (*self.workload.inputs, "out")
        return Plan(
            self.file,
            {"workload": self.workload, "microkernel": self.rows[0], "lanes": lanes, "mr": mr}
            | config,
            (launch_tasks(self.workload.op, arguments, tasks, self.target),),
            tile=s.m * streams,
            registers=mr * streams * lanes,
            traffic=self.workload.inputs["data"].itemsize * tasks * s.k * (s.m + streams),
            flops=2 * tasks * s.m * streams * s.k,
        )


class DenseGemv(Gemv):
    name = "dense_thin.cpu"
    computes = Dense


class BatchMatmulGemv(Gemv):
    name = "batch_matmul_thin.cpu"
    computes = BatchMatmul


class Int8DenseGemv(DenseGemv):
    name = "dense_int8_thin.cpu"
    accumulator = "int32"
