"""Softmax and log-softmax on a CPU."""

from functools import cached_property

from autotune.ops.reductions import Reduce, Softmax
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.prelude import launch_tasks
from autotune.templates.cpu.reduce_walk import Walk
from autotune.templates.template import Template
from autotune.tensor import Tensor

_CACHED_BYTES = 256 * 1024  # what stays in any core's own cache between passes


class CpuSoftmax(Template[Softmax]):
    name = "softmax.cpu"
    key = "cpu"
    computes = Softmax

    def applies(self) -> bool:
        return self.workload.dtype == "float32"

    applies_to_symbols = applies

    @cached_property
    def _walk(self) -> Walk:
        runs = Reduce(tuple(self.workload.sizes), axis=(1,)).runs
        return Walk(runs, self.target, rounds=True)

    def knobs(self) -> Space:
        return self._walk.knobs()

    def preferred(self) -> Config:
        walk = self._walk
        room = min(_CACHED_BYTES, self.target.max_shared_bytes) // (4 * walk.lanes)
        strip = min(16, room // walk.rows)
        return walk.preferred(strip if strip >= 2 else 16)

    def plan(self, config: Config) -> Plan:
        walk, target = self._walk, self.target
        partition = walk.tile(config)
        strips = walk.outer * partition.strips
        kept_vectors = walk.line_vectors if walk.along else walk.rows * partition.vectors
        if partition.parts == 1:
            kept_bytes = 4 * walk.lanes * kept_vectors
            launches = [launch_tasks("softmax", ("data", "out"), strips, target, kept_bytes)]
            temporaries = {}
        else:
            tasks, slots = strips * partition.parts, strips * partition.vectors
            temporaries = {"partial": Tensor((slots, partition.parts, 2, walk.lanes), "float32")}
            launches = [
                launch_tasks("measure", ("data", "partial"), tasks, target),
                launch_tasks("merge", ("partial",), slots, target),
                launch_tasks("softmax", ("data", "partial", "out"), tasks, target),
            ]
        return Plan(
            "cpu/softmax.cl.j2",
            {
                "walk": walk,
                "partition": partition,
                "log": self.workload.log,
                "kept_vectors": kept_vectors,
            },
            tuple(launches),
            temporaries,
            tile=walk.size // (strips * partition.parts),
            registers=walk.lanes * (partition.streams if walk.along else partition.vectors),
            traffic=4 * walk.size * (3 if temporaries else 2),
            flops=walk.size * (32 if temporaries else 18),  # with two exponentials or one
        )
