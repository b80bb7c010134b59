"""Products of a few rows on a CPU. They wait for the weights, so those are read in place, several
rows at once, and each lane sums its own part of the depth."""

from autotune.ops.products import BatchMatmul, Dense, Product
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.prelude import PREFETCH_DISTANCES, lanes_within, launch_tasks
from autotune.templates.template import Template, ceil_div, require_at_most

_MOST_ROWS = 6


class ThinProduct(Template[Product]):
    key = "cpu"
    file = "cpu/dense_thin.cl.j2"

    @property
    def is_thin(self) -> bool:
        return self.workload.sizes.m <= _MOST_ROWS

    def applies(self) -> bool:
        return self.workload.dtype == "float32" and self.is_thin

    @property
    def priority(self) -> int:
        """Folding the lanes of each sum takes too long in a shallow product."""
        s = self.workload.sizes
        return 20 if s.m <= 4 and s.k >= 8 * self.target.vector_width else 5

    def knobs(self) -> Space:
        streams = [n for n in (1, 2, 3, 4, 6, 8, 12) if n <= self.workload.sizes.n]
        return Space(streams=streams, prefetch=PREFETCH_DISTANCES)

    def preferred(self) -> Config:
        return {"streams": 8, "prefetch": 0}

    def plan(self, config: Config) -> Plan:
        s, streams = self.workload.sizes, config["streams"]
        lanes = lanes_within(s.k, self.target)
        registers = 32 if self.target.vector_width == 16 else 16
        require_at_most("vector registers", s.m * (streams + 1) + 1, registers)
        tasks = s.batch * ceil_div(s.n, streams)
        arguments = (*self.workload.inputs, "out")
        return Plan(
            self.file,
            {"workload": self.workload, "lanes": lanes, **config},
            (launch_tasks(self.workload.op, arguments, tasks, self.target),),
            tile=s.m * streams,
            registers=s.m * streams * lanes,
            traffic=self.workload.inputs["data"].itemsize * tasks * s.k * (s.m + streams),
            flops=2 * tasks * s.m * streams * s.k,
        )


class ThinDense(ThinProduct):
    name = "dense_thin.cpu"
    computes = Dense


class ThinBatchMatmul(ThinProduct):
    name = "batch_matmul_thin.cpu"
    computes = BatchMatmul
