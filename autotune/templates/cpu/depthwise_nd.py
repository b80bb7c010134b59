"""3D and transposed depthwise convolutions on a CPU. Vectors lie along the channels."""

from autotune.ops.convolution import Conv2d, Convolution
from autotune.plan import Launch, Plan
from autotune.space import Config, Space
from autotune.templates.cpu.prelude import launch_tasks
from autotune.templates.cpu.sizes import up_to
from autotune.templates.template import Template, ceil_div
from autotune.tensor import Tensor


class CpuDepthwiseNd(Template[Convolution]):
    name = "depthwise_conv_nd.cpu"
    key = "cpu"
    computes = Convolution

    def applies(self) -> bool:
        if isinstance(self.workload, Conv2d):
            return False
        g = self.workload.geometry
        return self.workload.dtype == "float32" and g.channels == g.filters == 1 < g.groups

    def applies_to_symbols(self) -> bool:
        return self.workload.has_fixed_taps and self.applies()

    @property
    def priority(self) -> int:
        return 20  # A GEMM would fill one lane of each vector.

    def knobs(self) -> Space:
        return Space(rows=up_to(self.workload.geometry.dimensions[1].outputs, [1, 2, 4, 8]))

    def preferred(self) -> Config:
        return {"rows": 4}

    def plan(self, config: Config) -> Plan:
        conv, g, lanes = self.workload, self.workload.geometry, max(self.target.vector_width, 4)
        z, y, _ = g.dimensions
        tasks = g.batch * z.outputs * ceil_div(y.outputs, config["rows"])
        temporaries = {} if g.is_channels_last else {"turned": conv.inputs["data"]}
        arguments = (next(iter(temporaries), "data"), "packed", *conv.operands, "out")
        launches = [launch_tasks("depthwise", arguments, tasks, self.target)]
        if temporaries:
            runs = g.batch * ceil_div(g.input_pixels, 4 * lanes)
            launches.insert(0, launch_tasks("turn", ("data", "turned"), runs, self.target))
        return Plan(
            "cpu/depthwise_nd.cl.j2",
            {**config, "workload": conv, "g": g, "lanes": lanes, "tasks": tasks},
            tuple(launches),
            temporaries,
            (Launch("pack", ("weight", "packed"), (1, 1, 1)),),
            {"packed": Tensor((ceil_div(g.groups, lanes), g.taps, lanes), "float32")},
            tile=conv.output.size // tasks,
            registers=lanes * lanes,
            traffic=conv.bytes,
            flops=conv.flops,
        )
