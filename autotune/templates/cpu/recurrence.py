"""A recurrence on a CPU. Cores share the directions and the batch, since the steps are in order."""

from autotune.extent import minimum
from autotune.ops.recurrence import Recurrence
from autotune.plan import Launch, Plan
from autotune.space import Config, Space
from autotune.templates.cpu.prelude import launch_tasks
from autotune.templates.template import Template, ceil_div
from autotune.tensor import Tensor


class CpuRecurrence(Template[Recurrence]):
    name = "recurrence.cpu"
    key = "cpu"
    computes = Recurrence

    def applies_to_symbols(self) -> bool:
        return True

    def knobs(self) -> Space:
        return Space(rows=[1, 2, 3, 4, 6], vectors=[1, 2, 4, 8])

    def preferred(self) -> Config:
        vectors = ceil_div(self.workload.sizes[2], self.target.vector_width)
        return {"rows": 3, "vectors": min(vectors, 4)}

    def plan(self, config: Config) -> Plan:
        workload, target, lanes = self.workload, self.target, self.target.vector_width
        (_, batch, size), directions = workload.sizes, workload.directions
        width = config["vectors"] * lanes
        padded = ceil_div(size, width) * width
        columns = directions * workload.gates * padded
        blocks = minimum(batch, ceil_div(target.compute_units, directions))
        read = ["packed" if name == "weight" else name for name in workload.inputs]
        variables = {"workload": workload, "lanes": lanes, "padded": padded, "blocks": blocks}
        return Plan(
            "cpu/recurrence.cl.j2",
            {**variables, "read": read, **config},
            (Launch("recurrence", (*read, "scratch", "out"), (directions * blocks, 1, 1)),),
            {"scratch": Tensor((batch, directions, workload.gates + 2, padded), "float32")},
            (launch_tasks("pack", ("weight", "packed"), columns // width, target),),
            {"packed": Tensor((columns, size), "float32")},
            tile=config["rows"] * width,
            registers=config["rows"] * width,
            traffic=workload.bytes,
            flops=workload.flops // size * padded,
        )
