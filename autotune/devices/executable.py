"""This module compiles a program for a device, and checks that its launches can run there."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autotune.devices import libraries
from autotune.devices.device import Buffer, Command, Device
from autotune.plan import Launch, Program
from autotune.target import Target


class Executable:
    """`pack` and `run` queue a program's launches on buffers that have the plan's names.

    Unlike an executor, it owns no buffer. So measurement can put each between guard zones.
    """

    def __init__(self, device: Device, program: Program, target: Target) -> None:
        self.program = program
        launches = program.kernel_launches
        self.module = device.compile(program.source, launches, target) if launches else None
        self.pack = _by_name(device, self.module, program.packing)
        self.run = _by_name(device, self.module, program.launches)


def _by_name(
    device: Device, module: Any, launches: Sequence[Launch]
) -> Callable[[Mapping[str, Buffer]], None]:
    if not launches:
        return lambda buffers: None
    names = list(dict.fromkeys(name for launch in launches for name in launch.arguments))
    commands = [Command(module, each, [*map(names.index, each.arguments)]) for each in launches]
    enqueue = libraries.interleaved(device, commands, device.sequence)
    return lambda buffers: enqueue([buffers[name] for name in names])
