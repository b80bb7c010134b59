"""In correlation on a GPU, threads lie along a row, and each accumulates several shifts."""

from autotune.ops.cost_volume import Correlation
from autotune.plan import Launch, Plan
from autotune.space import Config, Space
from autotune.templates.template import Template, ceil_div


class GpuCorrelation(Template[Correlation]):
    name = "correlation.gpu"
    key = "gpu"
    computes = Correlation

    def knobs(self) -> Space:
        return Space(
            threads=[n for n in (32, 64, 128, 256) if n <= self.target.max_threads] or [1],
            tile_shifts=[n for n in (1, 3, 5, 7, 9, 11, 21) if n <= self.workload.shifts],
            unroll=[1, 2, 4],
        )

    def preferred(self) -> Config:
        # Shifts share a load of the first image, but every multiprocessor needs its threads.
        spare = self.workload.output.size // (512 * self.target.compute_units)
        return {"threads": 128, "tile_shifts": min(spare, 11), "unroll": 2}

    def plan(self, config: Config) -> Plan:
        w, threads, shifts = self.workload, config["threads"], config["tile_shifts"]
        tiles = ceil_div(w.shifts, shifts)
        items = w.output.size // w.shifts * tiles
        grid = (ceil_div(items, threads), 1, 1)
        return Plan(
            "gpu/correlation.c.j2",
            {**config, "workload": w, "dtype": w.dtype, "tiles": tiles, "items": items},
            (Launch("correlation", (*w.inputs, "out"), grid, (threads, 1, 1)),),
            tile=threads * shifts,
            registers=shifts,
            traffic=items * (2 * w.terms + shifts) * w.output.itemsize,
            flops=2 * items * shifts * w.terms,
        )
