"""The best k of each row on a CPU, by a heap. A chunk that cannot enter it is passed over whole."""

from autotune.ops.selection import TopK
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.prelude import launch_tasks
from autotune.templates.template import Template
from autotune.tensor import Tensor


class CpuTopK(Template[TopK]):
    name = "top_k.cpu"
    key = "cpu"
    computes = TopK

    def applies_to_symbols(self) -> bool:
        return True

    def knobs(self) -> Space:
        return Space(chunk=[16, 32, 64, 128])

    def preferred(self) -> Config:
        return {"chunk": 32}

    def plan(self, config: Config) -> Plan:
        workload = self.workload
        return Plan(
            "cpu/top_k.cl.j2",
            {"workload": workload, **config},
            (launch_tasks("top_k", ("data", "heaps", "out"), workload.data[0], self.target),),
            {"heaps": Tensor(workload.output.shape, workload.key_dtype)},
            tile=workload.k,
            traffic=workload.bytes,
            flops=workload.flops,
        )
