"""What every backend offers. A device knows buffers and launches, nothing of operators."""

import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from autotune.cores import usable_cores
from autotune.devices.info import DeviceInfo
from autotune.errors import CompileError
from autotune.plan import Launch, Program
from autotune.target import Target
from autotune.tensor import Array, Tensor

Buffer = Any  # the backend's handle to memory, which is freed when the last handle goes
Launcher = Callable[[Sequence[Buffer]], None]


class Command(NamedTuple):
    """One launch of a schedule. An int stands for that one of the buffers given to a replay."""

    module: Any
    launch: Launch
    buffers: Sequence[Buffer | int]

    def resolved(self, given: Sequence[Buffer]) -> list[Buffer]:
        return [given[each] if isinstance(each, int) else each for each in self.buffers]


class Device(ABC):
    """One open device with one in-order queue. Its failures are raised as `autotune.Error`."""

    info: DeviceInfo

    @abstractmethod
    def to_device(self, array: Array) -> Any:
        """A copy of `array` as a pyopencl or pycuda array."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for everything that has been queued, and then `run_pending_checks`."""

    @abstractmethod
    def empty(self, tensor: Tensor) -> Any:
        """An uninitialised device array."""

    @abstractmethod
    def buffer_of(self, array: Any) -> Buffer | None:
        """The memory of a device array; None for any other object."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer: ...

    @abstractmethod
    def scalar(self, value: np.generic) -> Buffer:
        """What a launch takes in a buffer's place, for an argument that is passed by value."""

    @abstractmethod
    def slice(self, buffer: Buffer, offset: int, nbytes: int) -> Buffer:
        """Part of an allocation, at a multiple of 4096 bytes. It keeps the whole alive."""

    @abstractmethod
    def write(self, buffer: Buffer, array: Array) -> None:
        """Copy a contiguous array in, and return once the array may change again."""

    @abstractmethod
    def read(self, buffer: Buffer, array: Array) -> None:
        """Copy out into a contiguous array, after all that has been queued."""

    @abstractmethod
    def compile(self, source: str, launches: Sequence[Launch], target: Target) -> Any:
        """A loaded module that can serve those launches, or `CompileError`."""

    @abstractmethod
    def launcher(self, module: Any, launch: Launch) -> Launcher:
        """What queues that launch; `InvalidConfig` if the compiled kernel cannot run so."""

    @abstractmethod
    def record(self, commands: Sequence[Command]) -> Launcher:
        """What queues all the commands in order, allocating nothing. It raises as `launcher` does.

        It keeps their modules and buffers alive. One thread at a time may call it.
        """

    @abstractmethod
    def time(self, enqueue: Callable[[], object], calls: int) -> float:
        """Seconds per call: synchronised wall time on a CPU, the device's own clock on a GPU."""

    def allocate_for(self, tensor: Tensor) -> Buffer:
        """Memory of the tensor's scope. A texture can be read and written, but not sliced."""
        return self.allocate(tensor.nbytes)

    def sequence(self, commands: Sequence[Command]) -> Launcher:
        """As `record`, for the few launches of one program, where recording would not pay."""
        launchers = [(self.launcher(each.module, each.launch), each) for each in commands]

        def enqueue(given: Sequence[Buffer]) -> None:
            for launch, command in launchers:
                launch(command.resolved(given))

        return enqueue

    def compile_all(
        self,
        programs: Sequence[Program],
        target: Target,
        on_compiled: Callable[[], None] = lambda: None,
    ) -> list[Any]:
        """A module for each program, compiled side by side. `on_compiled` is called for each."""
        threads = ThreadPoolExecutor(usable_cores())
        try:
            futures = {
                source: threads.submit(self.compile, source, launches, target)
                for source, launches in launches_by_source(programs).items()
            }
            modules = []
            for program in programs:
                modules.append(futures[program.source].result())
                on_compiled()
            return modules
        finally:
            threads.shutdown(cancel_futures=True)

    def keep_if_captured(self, owner: object) -> None:  # noqa: B027
        """Keep `owner` alive if what is queued now goes into a caller's graph, to be run later."""

    def _is_capturing(self) -> bool:
        return False

    @cached_property
    def is_queued(self) -> bool:
        """Whether a launch may return before it is done."""
        return bool(self.info.target.kind.attribute("backend") != "llvm")

    def check_after_wait(self, check: Callable[[], None]) -> None:
        """Have the next synchronisation call `check`, which raises if queued work went wrong.

        Work in a caller's graph can run again unseen, so every later one calls its check.
        """
        if self._is_capturing():
            self._lasting_checks.add(check)
        else:
            self._pending_checks.add(check)

    def run_pending_checks(self) -> None:
        """Whatever has waited for the device on a user's behalf calls this, as `get` does."""
        for check in [*self._pending_checks, *self._lasting_checks]:
            self._pending_checks.discard(check)
            check()

    @cached_property
    def _pending_checks(self) -> set[Callable[[], None]]:
        return set()

    @cached_property
    def _lasting_checks(self) -> set[Callable[[], None]]:
        return set()

    def mirror(self, array: Array, *, copy: bool) -> Buffer:
        """A buffer that stands for a contiguous host array during one call."""
        buffer = self.allocate(array.nbytes)
        if copy:
            self.write(buffer, array)
        return buffer


def launches_by_source(programs: Sequence[Program]) -> dict[str, list[Launch]]:
    launches: dict[str, list[Launch]] = {}
    for program in programs:
        launches.setdefault(program.source, []).extend(program.kernel_launches)
    return launches


def wrong_parameter(launch: Launch, position: int, declared: str) -> CompileError:
    name, dtype = launch.arguments[position], launch.dtypes[position]
    given = f"a scalar of {dtype}" if dtype else "an array; a scalar is given as a bare dtype"
    parameter = f"parameter {position + 1} of {launch.kernel}"
    return CompileError(f"{parameter} is {declared}, but {name} is {given}")


def wall_time(call: Callable[[], object], calls: int) -> float:
    """The median, in seconds."""
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
