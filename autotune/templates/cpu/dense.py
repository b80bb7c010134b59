"""Matrix products on a CPU: rows read in place, times transposed panels of the weights."""

from autotune.ops.products import BatchMatmul, Dense, Product
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.core import PAUSE, Region, Blocked, ceil_div, evenly, pieces


class PanelProduct(Blocked[Product]):
    def knobs(self) -> Space:
        return Space(
            tile_rows=[2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14],
            tile_vectors=[1, 2, 3, 4, 5],
            block=[32, 64, 128, 256, 512],
            depth=[64, 128, 256, 512, 1024],
            shares=[1, 2, 4, 8],
        )

    def preferred(self) -> Config:
        return {"tile_rows": 6, "tile_vectors": 4, "block": 128, "depth": 256, "shares": 2}

    def lay_out(self, config: Config) -> Plan:
        s, tile, lanes = self.workload.sizes, self.tile(config), self.lanes
        # A layer's weights are packed once. A batch's change with every call, so tasks pack them.
        prepacked = isinstance(self.workload, Dense)
        block = evenly(s.rows, config["block"])
        depth = min(ceil_div(evenly(s.depth, config["depth"]), lanes) * lanes, s.depth)
        blocks, panels = ceil_div(s.rows, block), ceil_div(s.columns, tile.vectors * lanes)
        shares = min(config["shares"], panels)
        pauses = ceil_div(block, tile.rows) * ceil_div(s.depth, PAUSE)
        reads = Region.of(1, block * s.depth, 0, pauses * (panels // shares))
        writes = Region.of(block, tile.vectors * lanes, s.columns, pauses)
        constants = {
            "pause": PAUSE,
            "reads": reads,
            "writes": writes,
            **{"tile": tile, "block": block, "blocks": blocks, "counts": pieces(s.rows, block)},
            **{"depth": depth, "panels": panels, "shares": shares, "prepacked": prepacked},
        }
        return self.assemble(
            "product",
            constants,
            tasks=s.batch * shares * blocks,
            work=(block if prepacked else block + depth) * tile.vectors,
            packed=panels * s.depth * tile.vectors if prepacked else 0,
            packers=panels,
        )


class CpuDense(PanelProduct):
    name = "dense.cpu"
    computes = Dense


class CpuBatchMatmul(PanelProduct):
    name = "batch_matmul.cpu"
    computes = BatchMatmul
