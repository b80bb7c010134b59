"""These templates compute each output by itself. They serve elementwise, take, concat and pool.

An operator sees its output as a matrix, and its kernel file computes the value at a row and a
column. A kernel for CPUs or for GPUs loops over those. A template inherits from one of each.
"""

import math
from abc import abstractmethod
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple, TypeVar

from autotune.ops.elementwise import Elementwise
from autotune.ops.movement import FAULT, Concat, Take
from autotune.ops.pooling import Pool
from autotune.ops.workload import Workload
from autotune.plan import Launch, Plan
from autotune.space import Config, Space
from autotune.templates.cpu.prelude import lanes_within
from autotune.templates.template import Template, ceil_div
from autotune.tensor import Tensor

W = TypeVar("W", bound=Workload)

_SMALLEST_TASK = 2048  # outputs; another core would take longer to fetch fewer than to make them
_INTEGERS = {
    "bool": "unsigned char",
    "uint8": "unsigned char",
    "int8": "signed char",
    "int32": "int",
    "int64": "int64",
}
# These are the C types of each dtype, as it lies in memory and as a variable holds it.
_STORED = _INTEGERS | {"float32": "float", "float16": "element"}
_HELD = _INTEGERS | {"float32": "vector", "float16": "vector"}


class Matrix(NamedTuple):
    widths: tuple[int, ...]  # of the segments of a row, which are computed in different ways
    # Each input that is read along a row has a stride from one column to the next.
    strides: dict[str, int]
    dtypes: set[str]  # of the values, which are vectors only if they are all float32
    variables: dict[str, Any]


class Map(Template[W]):
    file: ClassVar[str]

    @property
    @abstractmethod
    def matrix(self) -> Matrix: ...

    @property
    def temporaries(self) -> dict[str, Tensor]:
        return {}

    def assemble(self, grid: int, block: int, kernel: str, **variables: Any) -> Plan:
        workload, matrix = self.workload, self.matrix
        segments = list(zip(accumulate(matrix.widths, initial=0), matrix.widths, strict=False))
        shared = {
            "workload": workload,
            "kernel": kernel,
            "c_types": _STORED,
            "held": _HELD,
            "segments": segments,
            "columns": sum(matrix.widths),
            "strides": matrix.strides,
            "temporaries": self.temporaries,
            "passed": [*workload.inputs, *self.temporaries],
        }
        launch = Launch(
            workload.op, (*workload.inputs, *self.temporaries, "out"), (grid, 1, 1), (block, 1, 1)
        )
        return Plan(
            self.file,
            shared | matrix.variables | variables,
            (launch,),
            self.temporaries,
            tile=ceil_div(workload.output.size, grid),
            traffic=workload.bytes,
            flops=workload.flops,
        )


class CpuMap(Map[W]):
    key = "cpu"

    def applies(self) -> bool:
        return "float16" not in self.matrix.dtypes

    def knobs(self) -> Space:
        return Space(tasks=[1, 4, 16], unroll=[1, 2, 4])

    def preferred(self) -> Config:
        return {"tasks": 4, "unroll": 2}

    def plan(self, config: Config) -> Plan:
        matrix, size = self.matrix, self.workload.output.size
        lanes = lanes_within(min(matrix.widths), self.target) if matrix.dtypes == {"float32"} else 1
        groups = min(config["tasks"] * self.target.compute_units, ceil_div(size, _SMALLEST_TASK))
        rows = size // sum(matrix.widths)
        pieces = 1 if rows >= 4 * groups else groups // math.gcd(rows, groups)  # of a row
        sizes = {"lanes": lanes, "rows": rows, "pieces": pieces, "unroll": config["unroll"]}
        return self.assemble(groups, 1, "cpu/map.j2", **sizes)


class GpuMap(Map[W]):
    key = "gpu"

    def knobs(self) -> Space:
        threads = [n for n in (64, 128, 256, 512) if n <= self.target.max_threads] or [1]
        return Space(threads=threads, items=[1, 2, 4, 8])

    def preferred(self) -> Config:
        # More loads in flight for each thread, once every multiprocessor has its threads.
        spare = self.workload.output.size // (1024 * self.target.compute_units)
        return {"threads": 256, "items": min(spare, 4)}

    def plan(self, config: Config) -> Plan:
        grid = ceil_div(self.workload.output.size, config["threads"] * config["items"])
        dtype = "float16" if "float16" in self.matrix.dtypes else "float32"
        return self.assemble(grid, config["threads"], "gpu/map.j2", dtype=dtype, lanes=1, **config)


class ElementwiseMap(Map[Elementwise]):
    computes: ClassVar[type[Workload]] = Elementwise
    file = "maps/elementwise.j2"

    @property
    def matrix(self) -> Matrix:
        """A row is as long as every operand keeps one stride."""
        operands = self.workload.operands
        columns = math.gcd(*(operand.shape[-1] for operand in operands))
        strides, row_axes = {}, {}
        for name, operand in zip(self.workload.inputs, operands, strict=True):
            *outer, (length, strides[name]) = operand.axes
            axes = [*outer, (length // columns, strides[name] * columns)]
            row_axes[name] = operand.with_axes(axes).merged().axes
        return Matrix((columns,), strides, self.workload.dtypes, {"row_axes": row_axes})


class TakeMap(Map[Take]):
    computes: ClassVar[type[Workload]] = Take
    file = "maps/take.j2"

    @property
    def temporaries(self) -> dict[str, Tensor]:
        return {FAULT: Tensor((1,), "int32")} if self.workload.checked else {}

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.workload.data[-1:], {"data": 1}, {self.workload.dtype}, {})


class ConcatMap(Map[Concat]):
    computes: ClassVar[type[Workload]] = Concat
    file = "maps/concat.j2"

    @property
    def matrix(self) -> Matrix:
        strides = dict.fromkeys(self.workload.inputs, 1)
        return Matrix(self.workload.widths, strides, {self.workload.dtype}, {})


class PoolMap(Map[Pool]):
    computes: ClassVar[type[Workload]] = Pool
    file = "maps/pool.j2"

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.workload.data[-1:], {"data": 1}, {self.workload.dtype}, {})


class CpuElementwise(CpuMap[Elementwise], ElementwiseMap):
    name = "elementwise.cpu"


class GpuElementwise(GpuMap[Elementwise], ElementwiseMap):
    name = "elementwise.gpu"


class CpuTake(CpuMap[Take], TakeMap):
    name = "take.cpu"


class GpuTake(GpuMap[Take], TakeMap):
    name = "take.gpu"


class CpuConcat(CpuMap[Concat], ConcatMap):
    name = "concat.cpu"


class GpuConcat(GpuMap[Concat], ConcatMap):
    name = "concat.gpu"


class CpuPool(CpuMap[Pool], PoolMap):
    name = "pool.cpu"


class GpuPool(GpuMap[Pool], PoolMap):
    name = "pool.gpu"
