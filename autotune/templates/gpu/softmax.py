"""Softmax takes one pass where a row fits into registers, and is online where it does not."""

from functools import cached_property

from autotune.ops.reductions import Softmax, reduce
from autotune.plan import Launch, Plan
from autotune.space import Config
from autotune.templates.gpu.reduction import Reduction, round_up
from autotune.templates.gpu.sweep import Axes
from autotune.tensor import Tensor


class GpuSoftmax(Reduction[Softmax]):
    name = "softmax.gpu"
    computes = Softmax

    @cached_property
    def axes(self) -> Axes:
        return Axes.of(reduce(self.workload.data, axis=self.workload.axis).runs)

    def preferred(self) -> Config:
        config = self.spread(self.max_threads, values_per_lane=16)
        lanes, vector = config["lanes"], config["vector"]
        groups, vectors = self.axes.in_vectors(vector)
        whole_row = round_up(vectors / lanes)
        if whole_row * vector <= 32:
            config |= {"loads": whole_row, "splits": 1}
        # Small blocks overlap one row's arithmetic with another's loads.
        neighbours = 1 if self.axes.rows_are_contiguous else min(32 // vector, round_up(groups))
        return config | {"threads": min(max(lanes * neighbours, 128), self.max_threads)}

    def plan(self, config: Config) -> Plan:
        sweep, softmax = self.sweep(config), self.workload
        in_registers = sweep.steps == 1 and sweep.splits == 1
        temporaries = {}
        launches: tuple[Launch, ...] = (sweep.launch("softmax", ("data", "out"), 4),)
        if sweep.splits > 1:
            temporaries["partial"] = Tensor((self.axes.results, sweep.splits, 2), "float32")
            launches = (
                sweep.launch("softmax_partial", ("data", "partial"), 4),
                sweep.launch("softmax", ("data", "partial", "out"), 4),
            )
        variables = {"dtype": softmax.dtype, "log": softmax.log, "in_registers": in_registers}
        return Plan(
            "gpu/softmax.c.j2",
            {**variables, "sweep": sweep, "vector": sweep.vector},
            launches,
            temporaries,
            tile=sweep.threads * sweep.steps * sweep.loads * sweep.vector,
            registers=sweep.loads * sweep.vector,
            traffic=self.data.nbytes * (2 if in_registers else 3),
            flops=5 * launches[0].blocks * sweep.threads * sweep.steps * sweep.loads * sweep.vector,
        )
