"""A cut is a division of a kernel's work into tasks. The wide cut suits a many-core machine.

A plan has about as many tasks as its target has cores. More tasks repeat some work, which would
slow a small machine, so a library holds both cuts and chooses between them where it runs.
"""

from dataclasses import replace

from autotune.graph.packing import packed_names
from autotune.ops.workload import Workload
from autotune.plan import Program
from autotune.runtime import arena
from autotune.runtime.schedule import Schedule
from autotune.space import Config
from autotune.target import Target
from autotune.target.target import as_written
from autotune.templates import template_classes

_FEWEST_CORES = 64


def wide_program(
    program: Program, workload: Workload, template: str, config: Config, target: Target
) -> Program:
    """Return the same config's program for many cores, or `program` if that cannot replace it."""
    cores = max(_FEWEST_CORES, 4 * target.compute_units)
    wide_target = Target({**as_written(target), "compute_units": cores})
    wide_template = template_classes()[template](workload, wide_target)
    if not wide_template.is_valid(config):
        return program
    wide = wide_template.program(config)
    return wide if _interface(wide, target) == _interface(program, target) else program


def wide_schedule(schedule: Schedule, target: Target) -> Schedule:
    """Return the schedule's wide cut, which keeps every buffer of `schedule` in its place.

    Temporaries that grow lie past the end of that arena, which a small machine never touches.
    """
    steps, buffers, grown = [], dict(schedule.buffers), {}
    for number, step in enumerate(schedule.steps):
        program = wide_program(step.program, step.workload, step.template, step.config, target)
        names = dict(step.buffers)
        for name, tensor in program.temporaries.items():
            if tensor != step.program.temporaries[name]:
                names[name] += " wide"
                buffers[names[name]] = tensor
                grown[names[name]] = arena.Lifetime(tensor.nbytes, range(number, number + 1))
        launches = tuple(
            replace(each, grid=(each.grid[0] * step.runs, *each.grid[1:]))
            for each in (program.packing + program.launches)[len(step.packing) :]
        )
        steps.append(replace(step, program=program, buffers=names, launches=launches))
    places, nbytes = arena.place(grown)
    offsets = schedule.offsets | {name: schedule.arena_bytes + at for name, at in places.items()}
    nbytes += schedule.arena_bytes
    return replace(schedule, steps=steps, buffers=buffers, offsets=offsets, arena_bytes=nbytes)


def _interface(program: Program, target: Target) -> tuple[object, ...]:
    arguments = [[n for n in each.arguments if n not in program.sizes] for each in program.launches]
    return arguments, [*program.temporaries], packed_names(program, target, "weight")
