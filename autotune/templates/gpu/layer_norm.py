"""In layer normalisation on a GPU, some threads of a block share each row."""

from autotune.ops.normalization import LayerNorm
from autotune.plan import Launch, Plan
from autotune.space import Config, Space
from autotune.templates.gpu.reduction import powers_of_two
from autotune.templates.template import Template, ceil_div


class GpuLayerNorm(Template[LayerNorm]):
    name = "layer_norm.gpu"
    key = "gpu"
    computes = LayerNorm

    def applies_to_symbols(self) -> bool:
        return True

    def knobs(self) -> Space:
        rows, length = self.workload.data
        return Space(lanes=powers_of_two(min(length, 1024)), rows=powers_of_two(min(rows, 32)))

    def preferred(self) -> Config:
        lanes = min(max(self.workload.data[1] // 4, 32), 256)
        return {"lanes": lanes, "rows": 128 // lanes}

    def plan(self, config: Config) -> Plan:
        workload, threads = self.workload, config["lanes"] * config["rows"]
        grid = (ceil_div(workload.data[0], config["rows"]), 1, 1)
        launch = Launch("layer_norm", (*workload.inputs, "out"), grid, (threads, 1, 1), 4 * threads)
        return Plan(
            "gpu/layer_norm.c.j2",
            {"workload": workload, "dtype": workload.dtype, **config},
            (launch,),
            tile=config["rows"] * workload.data[1],
            traffic=workload.bytes,
            flops=workload.flops,
        )
