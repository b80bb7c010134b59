"""A recurrence on a GPU. A block takes one sequence through all its steps in one direction."""

from autotune.ops.recurrence import Recurrence
from autotune.plan import Launch, Plan
from autotune.space import Config, Space
from autotune.templates.template import Template, ceil_div
from autotune.tensor import Tensor


class GpuRecurrence(Template[Recurrence]):
    name = "recurrence.gpu"
    key = "gpu"
    computes = Recurrence

    def applies_to_symbols(self) -> bool:
        return True

    def knobs(self) -> Space:
        threads = [n for n in (32, 64, 128, 256, 512, 1024) if n <= self.target.max_threads]
        return Space(threads=threads or [1], unroll=[4, 8, 16])

    def preferred(self) -> Config:
        return {"threads": self.workload.gates * self.workload.sizes[2], "unroll": 16}

    def plan(self, config: Config) -> Plan:
        workload, block = self.workload, (config["threads"], 1, 1)
        weight, grid = workload.inputs["weight"], (workload.sizes[1] * workload.directions, 1, 1)
        read = ["packed" if name == "weight" else name for name in workload.inputs]
        packing_grid = (ceil_div(weight.size, config["threads"]), 1, 1)
        # A block holds the sums of its gates and its states. A GRU's reset state is one more.
        states = len(workload.states) + (workload.cell == "gru")
        held = workload.sizes[2] * (workload.gates + states)
        spills = 4 * held > self.target.max_shared_bytes
        scratch = {"scratch": Tensor((grid[0], held), "float32")} if spills else {}
        return Plan(
            "gpu/recurrence.c.j2",
            {"workload": workload, "dtype": "float32", "read": read, "spills": spills, **config},
            (
                Launch(
                    "recurrence", (*read, *scratch, "out"), grid, block, 0 if spills else 4 * held
                ),
            ),
            scratch,
            packing=(Launch("pack", ("weight", "packed"), packing_grid, block),),
            constants={"packed": Tensor((weight.size,), "float32")},
            tile=workload.sizes[2],
            traffic=2 * workload.flops,
            flops=workload.flops,
        )
