"""This mainloop is for a GEMV, where memory is the limit. Threads split K, not the outputs."""

from collections.abc import Iterator

from autotune.extent import is_symbolic
from autotune.space import Config, Space
from autotune.templates.gpu.gemm import BlockTile, TiledGemm, W, up_to
from autotune.templates.template import require_at_most

_POWERS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class GemvMainloop(TiledGemm[W]):
    """Both operands must lie along k."""

    mainloop = "gpu/mainloop_gemv.j2"
    smallest_side = 1

    def knobs(self) -> Space:
        m, n = self.largest_tile
        return Space(
            threads_k=up_to(2 * self._loads_per_output - 1, *_POWERS)[-5:],
            groups=up_to(max(m, n), *_POWERS),  # stacked along the longer side
            work_y=up_to(m, 1, 2, 4, 8),  # rows per group
            work_x=up_to(n, 1, 2, 4, 8),
            split_k=self.split_choices(least_k=2048),
        )

    def candidates(self) -> Iterator[Config]:
        batch, m, n, *_ = self.matrices.gemm
        short, threads = min(m, n, 8), min(128, self.target.max_threads)
        reuse = min(short, 4)  # Each thread uses a load of the short operand this often.
        work_y, work_x = (short, reuse) if m <= n else (reuse, short)
        # An output gets a warp, or more if that fills the device and leaves a thread four loads.
        filling = 512 * self.target.compute_units * reuse // (batch * max(m, n))
        plenty = max(32, min(filling, self._loads_per_output // 4))
        threads_k = min(plenty, threads, self._loads_per_output)
        groups = min(threads // threads_k, max(m, n) // reuse)
        wanted = {"threads_k": threads_k, "groups": groups, "work_y": work_y, "work_x": work_x}
        yield self.space.nearest({**wanted, "split_k": 1})

    def tiling(self, config: Config) -> BlockTile:
        threads_k, groups = config["threads_k"], config["groups"]
        work_y, work_x = config["work_y"], config["work_x"]
        gemm, threads, accumulators = self.matrices.gemm, threads_k * groups, work_y * work_x
        tall = self._is_tall
        groups_y, groups_x = (groups, 1) if tall else (1, groups)
        require_at_most("accumulators per thread", accumulators, 32)
        tiling = BlockTile(
            groups_y * work_y,
            groups_x * work_x,
            threads_k * self._width,
            threads,
            adjacent=1,
            shared_bytes=4 * accumulators * (threads + 1),
            accumulators=accumulators,
            registers=accumulators + 8 * (work_y + work_x) + 24,
            step_cycles=(accumulators + work_y + work_x) * self._width * threads / 128,
            variables={**config, "groups_x": groups_x, "width": self._width},
        )
        if not self.workload.is_symbolic:
            most_groups = max(1, gemm.m // work_y if tall else gemm.n // work_x)
            self.require_warp(threads, available=most_groups * self._loads_per_output)
        return self.require_no_waste(tiling)

    @property
    def _is_tall(self) -> bool:
        """A symbolic product is given a GEMV where its rows are few, unless its columns are."""
        _, m, n, *_ = self.matrices.gemm
        return not is_symbolic(n) and (n <= 8 if is_symbolic(m) else m > n)

    @property
    def _width(self) -> int:
        return 4 if self.matrices.gemm.k % 4 == 0 else 1

    @property
    def _loads_per_output(self) -> int:
        return self.matrices.gemm.k // self._width
