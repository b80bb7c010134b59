"""These tables hold a schedule with numbers in place of names, as C needs it."""

from itertools import accumulate
from typing import NamedTuple

from autotune.ops.movement import FAULT
from autotune.plan import Launch
from autotune.runtime.schedule import Schedule, Step


class Constant(NamedTuple):
    buffer: str
    packable: int  # This many packing launches can have run once the constant is loaded.
    freed_after: int  # It is freed after this many packing launches. If a run reads it, this is 0.


class Tables:
    def __init__(self, schedule: Schedule) -> None:
        self.packing = distinct_packing(schedule)
        self.constants = _loading_order(self.packing, schedule.constants)
        buffers = [
            *(constant.buffer for constant in self.constants),
            *(view.buffer for view in (*schedule.inputs.values(), *schedule.outputs.values())),
            *([FAULT] if schedule.fault_messages else []),
            *schedule.offsets,
        ]
        self.numbers = {buffer: number for number, buffer in enumerate(buffers)}
        self.first_launches = [0, *accumulate(len(step.launches) for step in schedule.steps)]
        writers = {step.buffers["out"]: number for number, step in enumerate(schedule.steps)}
        stored = [(name, writers[view.buffer], view) for name, view in schedule.values.items()]
        self.stored = sorted(stored, key=lambda row: row[1])

    def places(self, step: Step, launch: Launch) -> list[int]:
        return [self.numbers[step.buffers[name]] for name in launch.arguments]


def distinct_packing(schedule: Schedule) -> list[tuple[Step, Launch]]:
    """Return the packing launches. Steps that pack the same weight alike share one result."""
    packing, packed = [], set[str]()
    for step in schedule.steps:
        results = {step.buffers[name] for name in step.program.constants}
        if step.packing and not results <= packed:
            packing += [(step, launch) for launch in step.packing]
            packed |= results
    return packing


def _loading_order(packing: list[tuple[Step, Launch]], kept: list[str]) -> list[Constant]:
    packable: dict[str, int] = {}
    last_use = {}
    for done, (step, launch) in enumerate(packing):
        for buffer in (step.buffers[name] for name in launch.arguments):
            packable.setdefault(buffer, done)
            last_use[buffer] = done + 1
        packable[next(reversed(packable))] = done + 1
    packable |= {buffer: len(packing) for buffer in kept if buffer not in packable}
    last_use |= dict.fromkeys(kept, 0)
    return [Constant(buffer, count, last_use[buffer]) for buffer, count in packable.items()]
