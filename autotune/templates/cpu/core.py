"""What the CPU's products share: a tile of sums in registers, and a workspace for each core."""

from typing import Any, NamedTuple, TypeVar

from autotune.ops.workload import Fusable
from autotune.plan import Launch, Plan
from autotune.space import Config
from autotune.templates.template import Template, require_at_most
from autotune.tensor import Tensor

F = TypeVar("F", bound=Fusable)

LINE = 16  # floats in a cache line
PAUSE = 8  # steps of the product between bursts of fetches


class Tile(NamedTuple):
    """Sums held in registers: rows of the data, by vectors along the weights' outputs."""

    rows: int
    vectors: int

    @property
    def registers(self) -> int:
        """The sums, one step's weights and a broadcast value."""
        return (self.rows + 1) * self.vectors + 1


class Workspace(NamedTuple):
    """One work-group's working memory: local where that fits, else a slice of a buffer."""

    vectors: int
    tasks: int
    is_local: bool


class Region(NamedTuple):
    """Runs of floats to fetch ahead of their use, `burst` at each pause of the product."""

    length: int
    stride: int
    burst: int

    @staticmethod
    def of(runs: int, length: int, stride: int, pauses: int) -> "Region":
        lines = ceil_div(length, LINE) + 1  # a run may start anywhere in a line
        return Region(
            length + LINE - 1, stride, LINE * min(ceil_div(lines, max(pauses // runs, 1)), 32)
        )


class Blocked(Template[F]):
    """A template around kernels/cpu/core.j2."""

    key = "cpu"

    def applies(self) -> bool:
        return self.workload.output.dtype == "float32"

    @property
    def lanes(self) -> int:
        return self.target.vector_width

    def tile(self, config: Config) -> Tile:
        tile = Tile(config["tile_rows"], config["tile_vectors"])
        require_at_most("vector registers", tile.registers, 32 if self.lanes == 16 else 16)
        return tile

    def assemble(
        self,
        kernel: str,
        constants: dict[str, Any],
        *,
        tasks: int,
        work: int,
        packed: int,
        packers: int,
    ) -> Plan:
        """The plan of one launch of `tasks` tasks, each needing `work` vectors of memory."""
        work_bytes = 4 * self.lanes * work
        workspace = Workspace(work, tasks, work_bytes <= self.target.max_shared_bytes)
        scratch = {"packed": Tensor((packed, self.lanes), "float32")} if packed else {}
        bias = ["bias"] if self.workload.bias else []
        arguments = ("data", "packed" if packed else "weight", *bias, "out")
        if workspace.is_local:
            launch = Launch(kernel, arguments, (tasks, 1, 1), shared_bytes=work_bytes)
        else:
            groups = min(tasks, self.target.compute_units)
            scratch["workspace"] = Tensor((groups, work, self.lanes), "float32")
            launch = Launch(kernel, (*arguments, "workspace"), (groups, 1, 1))
        return Plan(
            f"cpu/{type(self).__module__.rpartition('.')[2]}.cl.j2",
            {**constants, "workload": self.workload, "lanes": self.lanes, "workspace": workspace},
            (launch,),
            scratch,
            (Launch("pack", ("weight", "packed"), (packers, 1, 1)),) if packed else (),
        )


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def evenly(amount: int, most: int) -> int:
    """The size of the fewest equal pieces, of at most `most`, that cover `amount`."""
    return ceil_div(amount, ceil_div(amount, max(most, 1)))


def pieces(amount: int, size: int) -> list[int]:
    """The size of a whole piece of `amount`, and of the last."""
    return [min(size, amount), (amount - 1) % size + 1]


def spread(floats: int) -> int:
    """An odd number of cache lines, so that a walk with this stride uses every cache set."""
    return floats if floats < 16 else (ceil_div(floats, 16) | 1) * 16
