"""The best k of each row on a GPU. Blocks sort tiles, and each tile's best find their ranks."""

from autotune.errors import InvalidConfig
from autotune.extent import minimum
from autotune.ops.selection import TopK
from autotune.plan import Launch, Plan
from autotune.space import Config, Space
from autotune.templates.template import Template, ceil_div
from autotune.tensor import Tensor


class GpuTopK(Template[TopK]):
    name = "top_k.gpu"
    key = "gpu"
    computes = TopK

    def applies_to_symbols(self) -> bool:
        return True

    def knobs(self) -> Space:
        threads = [n for n in (32, 64, 128, 256, 512) if n <= self.target.max_threads] or [1]
        return Space(tile=[64, 128, 256, 512, 1024, 2048], threads=threads)

    def preferred(self) -> Config:
        tile = min(1 << (self.workload.data[1] - 1).bit_length(), 2048)
        return {"tile": tile, "threads": max(tile // 4, 32)}

    def plan(self, config: Config) -> Plan:
        workload, tile, threads = self.workload, config["tile"], config["threads"]
        if 2 * threads > tile:
            raise InvalidConfig("each thread needs a pair to compare")
        (rows, length), kept = workload.data, minimum(workload.k, tile)
        tiles, block = ceil_div(length, tile), (threads, 1, 1)
        keys = Tensor((rows * tiles, kept), workload.key_dtype)
        shared = tile * (keys.itemsize + 4)
        return Plan(
            "gpu/top_k.c.j2",
            {"workload": workload, "dtype": "float32", "tiles": tiles, "kept": kept, **config},
            (
                Launch(
                    "sort_tiles", ("data", "keys", "indices"), (rows * tiles, 1, 1), block, shared
                ),
                Launch(
                    "rank", ("keys", "indices", "out"), (ceil_div(keys.size, threads), 1, 1), block
                ),
            ),
            {"keys": keys, "indices": Tensor(keys.shape, "int32")},
            tile=tile,
            traffic=workload.bytes,
            flops=workload.flops,
        )
