"""Correlation on a CPU. Vectors lie along a row, and a tile holds the sums of several shifts."""

from autotune.ops.cost_volume import Correlation
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.microkernels import Tile
from autotune.templates.cpu.prelude import launch_tasks
from autotune.templates.cpu.sizes import evenly, spread, up_to
from autotune.templates.template import Template, ceil_div
from autotune.tensor import Tensor


class CpuCorrelation(Template[Correlation]):
    name = "correlation.cpu"
    key = "cpu"
    computes = Correlation

    def applies(self) -> bool:
        return self.workload.dtype == "float32"

    def knobs(self) -> Space:
        vectors = ceil_div(self.workload.output.shape[3], self.target.vector_width)
        return Space(
            tile_shifts=up_to(self.workload.shifts, [1, 2, 3, 5, 7, 9, 13]),
            tile_vectors=up_to(vectors, [1, 2, 3, 4]),
            unroll=[1, 2, 4],
        )

    def preferred(self) -> Config:
        return {"tile_shifts": 13, "tile_vectors": 1, "unroll": 2}

    def plan(self, config: Config) -> Plan:
        w, lanes = self.workload, self.target.vector_width
        (batch, channels, height, _), (*_, rows, columns) = w.data, w.output.shape
        tile = Tile(evenly(w.shifts, config["tile_shifts"]), config["tile_vectors"])
        tile.require_registers(self.target)
        strips = ceil_div(columns, tile.nr_vectors * lanes)
        reach = (2 * w.max_displacement + w.kernel_size - 1) // w.stride1
        line = spread(strips * tile.nr_vectors * lanes + reach)
        # A row of zeros stands for all that lie above and below an image.
        padded = Tensor((2 * batch * height + 1, w.stride1, channels, line), "float32")
        launches = (
            launch_tasks("pad", ("data", "other", "padded"), padded.shape[0], self.target),
            launch_tasks("correlation", ("padded", *w.operands, "out"), batch * rows, self.target),
        )
        sizes = {"lanes": lanes, "tile": tile, "line": line, "unroll": config["unroll"]}
        shifts = ceil_div(w.shifts, tile.mr) * tile.mr * w.shifts
        return Plan(
            "cpu/correlation.cl.j2",
            {"workload": w, **sizes},
            launches,
            {"padded": padded},
            tile=columns * w.shifts**2,
            registers=tile.mr * tile.nr_vectors * lanes,
            traffic=w.bytes + 2 * padded.nbytes,
            flops=2 * batch * rows * strips * tile.nr_vectors * lanes * shifts * w.terms,
        )
