"""Vendors' libraries, whose calls take their turn among a device's launches.

Each is a module here with `load()`, which raises `MachineError` if the library is missing, and
`launcher(device, problem)`.
"""

import importlib
import warnings
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from autotune.devices.device import Buffer, Command, Device, Launcher
from autotune.errors import MachineError
from autotune.plan import LibraryCall
from autotune.target import Target
from autotune.target.target import as_written, without


def usable(target: Target, *, here: bool) -> Target:
    """Drop the libraries that do not serve the target's kind or, for work `here`, are missing."""
    offered, kept = target.kind.attribute("libraries", ()), []
    for name in target.libs:
        try:
            if name not in offered:
                raise MachineError(f"{target.kind.name} takes {', '.join(offered) or 'none'}")
            if here:
                _module(name).load()
            kept.append(name)
        except MachineError as error:
            warnings.warn(f"-libs={name} is left out: {error}", stacklevel=1)
    if kept == target.libs:
        return target
    return Target(as_written(target) | {"libs": kept}) if kept else without(target, "libs")


def interleaved(
    device: Device, commands: Sequence[Command], record: Callable[[list[Command]], Launcher]
) -> Launcher:
    """Return a function that queues the commands. `record` gets the kernels between libraries."""
    parts: list[Launcher] = []
    for is_call, group in groupby(commands, lambda each: isinstance(each.launch, LibraryCall)):
        run = list(group)
        parts += [_prepared(device, each) for each in run] if is_call else [record(run)]
    if len(parts) == 1:
        return parts[0]

    def enqueue(given: Sequence[Buffer]) -> None:
        for part in parts:
            part(given)

    return enqueue


def _prepared(device: Device, command: Command) -> Launcher:
    """The library is called once now, as that is when it compiles its kernels, or refuses."""
    call = command.launch
    assert isinstance(call, LibraryCall)
    launcher = _module(call.kernel).launcher(device, call.problem)
    scratch = [device.allocate(tensor.nbytes) for tensor in call.problem.tensors]
    launcher(scratch)
    device.synchronize()
    return lambda given: launcher(command.resolved(given))


def _module(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")
