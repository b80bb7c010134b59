"""Matrix products on a CPU: rows read in place, times transposed panels of the weights."""

from autotune.ops.products import BatchMatmul, Dense, Product
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.core import Block, Blocked, Runs
from autotune.templates.cpu.sizes import evenly, pieces, up_to
from autotune.templates.template import ceil_div


class PanelProduct(Blocked[Product]):
    file = "cpu/dense.cl.j2"

    @property
    def n(self) -> int:
        return self.workload.sizes.n

    def knobs(self) -> Space:
        s = self.workload.sizes
        return self.shared_knobs(s.m, s.k, block=up_to(s.m, [32, 64, 128, 256, 512]))

    def preferred(self) -> Config:
        return self.shared_preferences() | {"block": 64 if self._is_prepacked else 256}

    @property
    def _is_prepacked(self) -> bool:
        """A layer's weights are packed once. A batch's differ in each call, so tasks pack them."""
        return isinstance(self.workload, Dense)

    def plan(self, config: Config) -> Plan:
        s, tile, lanes, prepacked = (
            self.workload.sizes,
            self.tile(config),
            self.lanes,
            self._is_prepacked,
        )
        rows = evenly(s.m, config["block"])
        depth = min(ceil_div(evenly(s.k, config["depth"]), lanes) * lanes, s.k)
        blocks = ceil_div(s.m, rows)
        block = Block(
            counts=pieces(s.m, rows),
            k=s.k,
            slabs=ceil_div(s.k, depth),
            work=(rows if prepacked else rows + depth) * tile.vectors,
            next_reads=Runs(1, rows * s.k),
        )
        variables = {"block": rows, "blocks": blocks, "depth": depth, "prepacked": prepacked}
        packers = self.panels(tile) if prepacked else 0
        return self.assemble(config, block, s.batch * blocks, variables, packers)


class CpuDense(PanelProduct):
    name = "dense.cpu"
    computes = Dense


class CpuBatchMatmul(PanelProduct):
    name = "batch_matmul.cpu"
    computes = BatchMatmul
