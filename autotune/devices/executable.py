"""A program compiled for a device."""

from collections.abc import Mapping

from autotune.devices.device import Buffer, Device
from autotune.plan import Program
from autotune.target import Target


class Executable:
    """Queues a program's launches on buffers named as its plan names them."""

    def __init__(self, device: Device, program: Program, target: Target) -> None:
        self.program = program
        module = device.compile(program.source, target)
        self._packing = [(device.launcher(module, e), e.arguments) for e in program.packing]
        self._launches = [(device.launcher(module, e), e.arguments) for e in program.launches]

    def pack(self, buffers: Mapping[str, Buffer]) -> None:
        for launch, names in self._packing:
            launch([buffers[name] for name in names])

    def run(self, buffers: Mapping[str, Buffer]) -> None:
        for launch, names in self._launches:
            launch([buffers[name] for name in names])
