"""Reductions on a CPU."""

from functools import cached_property

from autotune.ops.reductions import Reduce
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.prelude import launch_tasks
from autotune.templates.cpu.reduce_walk import Walk
from autotune.templates.template import Template
from autotune.tensor import Tensor

_PAGE = 1024  # elements
_C_TYPES = {"float32": "float", "int32": "int", "int64": "long"}
_IDENTITIES = {
    "sum": {"float32": "0", "int32": "0"},
    "mean": {"float32": "0", "int32": "0"},
    "prod": {"float32": "1", "int32": "1"},
    "max": {"float32": "-INFINITY", "int32": "INT_MIN"},
    "min": {"float32": "INFINITY", "int32": "INT_MAX"},
}


class CpuReduce(Template[Reduce]):
    name = "reduce.cpu"
    key = "cpu"
    computes = Reduce

    def applies(self) -> bool:
        return self.workload.dtype != "float16"

    applies_to_symbols = applies

    @cached_property
    def _walk(self) -> Walk:
        rounds = self.workload.dtype == "float32" and self.workload.reducer in ("sum", "mean")
        return Walk(self.workload.runs, self.target, rounds)

    def knobs(self) -> Space:
        return self._walk.knobs()

    def preferred(self) -> Config:
        walk = self._walk
        config = walk.preferred(strip=256 if walk.rows > 8 else 4)
        partition = walk.tile(config)
        # The hardware's own prefetching is best, given several streams of whole pages.
        if walk.along and partition.piece >= 4 * _PAGE:
            config.update(streams=8 if partition.piece >= 8 * _PAGE else 4, prefetch=0)
        elif partition.vectors * walk.lanes >= _PAGE:
            config.update(streams=8, prefetch=0)
        return config

    def plan(self, config: Config) -> Plan:
        workload, walk = self.workload, self._walk
        partition = walk.tile(config)
        element, result = _C_TYPES[workload.dtype], _C_TYPES[workload.output.dtype]
        if element == "int" and workload.reducer in ("sum", "prod"):
            element = result = "uint"  # which wraps, where int's overflow is undefined
        accumulator = "long" if (workload.reducer, element) == ("mean", "int") else element
        state_words = walk.lanes * (2 if workload.finds_index or accumulator == "long" else 1)

        strips = walk.outer * partition.strips
        slots = strips * partition.vectors
        if partition.parts == 1:
            launches, temporaries = (
                [launch_tasks("reduce", ("data", "out"), strips, self.target)],
                {},
            )
        else:
            temporaries = {"partial": Tensor((slots, partition.parts, state_words), "int32")}
            launches = [
                launch_tasks("reduce", ("data", "partial"), strips * partition.parts, self.target),
                launch_tasks("merge", ("partial", "out"), slots, self.target),
            ]
        variables = {
            "walk": walk,
            "partition": partition,
            "reducer": workload.reducer,
            "length": workload.length,
            "element": element,
            "accumulator": accumulator,
            "result": result,
            "identity": _IDENTITIES[workload.reducer.removeprefix("arg")][workload.dtype],
        }
        return Plan(
            "cpu/reduce.cl.j2",
            variables,
            tuple(launches),
            temporaries,
            tile=1 if walk.along else partition.vectors * walk.lanes,
            registers=state_words * (partition.streams if walk.along else partition.vectors),
            traffic=4 * (walk.size + slots * partition.parts * state_words),
            flops=walk.size,
        )
