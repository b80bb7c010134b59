"""The core for NVIDIA's tensor cores: each warp multiplies a tile of its own."""

from collections.abc import Iterator
from itertools import product

from autotune.space import Config, Space
from autotune.templates.gpu.tiled import BlockTile, Tiled, W, up_to

# sm_70 has tensor cores, but neither ldmatrix nor these shapes of mma.
_FIRST_ARCHITECTURE = {"float16": 75, "bfloat16": 80, "tf32": 80, "int8": 80}
# Warps, and outputs per warp, along one side of a tile.
_SIDES = ((2, 64), (2, 32), (2, 16), (1, 16))


class TensorTiled(Tiled[W]):
    """Both operands must lie along k."""

    core_file = "gpu/tensor_cores.j2"
    uses_tensor_cores = True

    def applies(self) -> bool:
        is_tf32 = getattr(self.workload, "precision", None) == "tf32"
        first = _FIRST_ARCHITECTURE.get("tf32" if is_tf32 else self.workload.dtype)
        return (
            first is not None
            and self.target.has_tensor_cores
            and self.target.compute_capability >= first
            and self.target.max_threads >= 32
            and super().applies()
        )

    @property
    def priority(self) -> int:
        return 20

    @property
    def chunk(self) -> int:
        """The elements in one copy of 16 bytes."""
        return 16 // self._itemsize

    def knobs(self) -> Space:
        m, n = self.largest_tile
        return Space(
            warps_y=up_to(m // 16, 1, 2, 4),
            warps_x=up_to(n // 16, 1, 2, 4),
            work_y=up_to(m, 16, 32, 64),  # rows per warp
            work_x=up_to(n, 16, 32, 64),
            tile_k=(4 * self.chunk, 8 * self.chunk),
            stages=(2, 3, 4),
            split_k=self.split_choices(least_k=64),
        )

    def candidates(self) -> Iterator[Config]:
        for (warps_y, work_y), (warps_x, work_x), stages in product(_SIDES, _SIDES, (3, 2)):
            # Whole lines of the cache and half the barriers, if two such blocks fit side by side.
            ring_bytes = 3 * 128 * (warps_y * work_y + warps_x * work_x)
            has_room = 2 * ring_bytes <= self.target.shared_bytes_per_unit
            is_deep = has_room and self.matrices.sizes.k >= 32 * self.chunk
            tile = {"warps_y": warps_y, "warps_x": warps_x, "work_y": work_y, "work_x": work_x}
            yield {**tile, "tile_k": (8 if is_deep else 4) * self.chunk, "stages": stages}

    def tiling(self, config: Config) -> BlockTile:
        work_y, work_x, k = config["work_y"], config["work_x"], config["tile_k"]
        m, n = config["warps_y"] * work_y, config["warps_x"] * work_x
        warps = config["warps_y"] * config["warps_x"]
        accumulators = work_y * work_x // 32
        chunks = k // self.chunk
        copies = (m + n) * chunks // (32 * warps)
        shared_bytes = 16 * config["stages"] * (m + n) * chunks
        tiling = BlockTile(
            m,
            n,
            k,
            threads=32 * warps,
            adjacent=4,
            shared_bytes=shared_bytes,
            accumulators=accumulators,
            registers=accumulators + (work_y + work_x) // 2 + 2 * copies + 24,
            step_cycles=8 * chunks * (m * n / 1024 + warps * (work_y + work_x) / 128),
            variables={**config, "chunk": self.chunk},
            is_dynamic=shared_bytes > self.target.max_shared_bytes,
        )
        return self.require_snug(tiling)
