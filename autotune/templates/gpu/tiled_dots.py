"""The core for thin products, where memory is the limit: threads share out k, not outputs."""

from collections.abc import Iterator

from autotune.space import Config, Space
from autotune.templates.gpu.tiled import Tiled, Tiling, W
from autotune.templates.template import require_at_most

_POWERS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class DotTiled(Tiled[W]):
    """Both operands must lie along k."""

    core_file = "gpu/tiled_dots.j2"

    def knobs(self) -> Space:
        return Space(
            threads_k=[n for n in _POWERS if n < 2 * self._loads_per_sum][-5:],
            groups=_POWERS[:-1],  # of threads_k threads, stacked along the longer side
            work_y=[n for n in _POWERS[:4] if n < 2 * self.matrices.sizes.rows],
            work_x=[n for n in _POWERS[:4] if n < 2 * self.matrices.sizes.columns],
            split_k=self.split_choices(least_depth=2048),
        )

    def candidates(self) -> Iterator[Config]:
        _, rows, columns, _ = self.matrices.sizes
        thin, threads = min(rows, columns, 8), min(128, self.target.max_threads)
        reuse = min(thin, 4)  # of the thin operand, by each thread
        work_y, work_x = (thin, reuse) if rows <= columns else (reuse, thin)
        # A whole warp reads each row; more threads only if each still has four loads in flight.
        threads_k = min(threads, max(self._loads_per_sum // 4, min(32, self._loads_per_sum)))
        groups = min(threads // threads_k, max(rows, columns) // reuse)
        wanted = {"threads_k": threads_k, "groups": groups, "work_y": work_y, "work_x": work_x}
        yield self.space.nearest({**wanted, "split_k": 1})

    def tiling(self, config: Config) -> Tiling:
        threads_k, groups = config["threads_k"], config["groups"]
        work_y, work_x = config["work_y"], config["work_x"]
        sizes, threads, sums = self.matrices.sizes, threads_k * groups, work_y * work_x
        groups_y, groups_x = (groups, 1) if sizes.rows > sizes.columns else (1, groups)
        require_at_most("sums per thread", sums, 32)
        tiling = Tiling(
            groups_y * work_y,
            groups_x * work_x,
            threads_k * self._width,
            threads,
            adjacent=1,
            shared_bytes=4 * sums * threads,
            accumulators=sums,
            registers=sums + 8 * (work_y + work_x) + 24,
            step_cycles=(sums + work_y + work_x) * self._width * threads / 128,
            constants={**config, "groups_x": groups_x, "width": self._width},
        )
        return self.require_snug(tiling, least=1)

    @property
    def _width(self) -> int:
        return 4 if self.matrices.sizes.depth % 4 == 0 else 1

    @property
    def _loads_per_sum(self) -> int:
        return self.matrices.sizes.depth // self._width
