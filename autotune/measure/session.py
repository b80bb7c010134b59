"""This module runs inside a worker's process, where it compiles, checks and times programs."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any, TypeVar

from autotune import devices
from autotune.cores import usable_cores
from autotune.devices import pocl
from autotune.devices.device import Device
from autotune.devices.executable import Executable
from autotune.errors import (
    BuildTimeout,
    CompileError,
    Error,
    InvalidConfig,
    MachineError,
    RunTimeout,
)
from autotune.measure.batch import Outcome
from autotune.measure.case import Case
from autotune.measure.check import Checker
from autotune.measure.timing import restoring, timed
from autotune.plan import Program
from autotune.records import ErrorNumber
from autotune.target import Target

T = TypeVar("T")

# With these words ptxas and AMD's compiler refuse a config for its size, which costs no trial.
_BEYOND_THE_DEVICE = re.compile(r"uses too much (shared|local) data|\(\d+\) exceeds limit \(\d+\)")


class Session:
    """Each method is a request that the parent can make. Programs are held in numbered slots."""

    def __init__(self, device_id: str) -> None:
        self._device_id = device_id
        self._executables: dict[int, Executable] = {}
        self._runs: dict[int, Callable[[], None]] = {}

    @cached_property
    def _device(self) -> Device:
        return devices.open_device(devices.require_device(None, self._device_id)[1])

    def load(self, case: Case) -> Outcome:
        self._runs.clear()
        self._checker: Checker | None = None  # This frees the last case's buffers first.
        self._checker = Checker(self._device, case)
        return Outcome()

    def precompile(self, programs: list[Program], target: Target) -> Outcome:
        """Fill the compiler's cache in parallel. What fails here will fail again in `compile`."""
        device = self._device

        def compile_one(program: Program) -> None:
            with suppress(Error):
                device.compile(program.source, program.kernel_launches, target)

        with ThreadPoolExecutor(usable_cores()) as threads:
            list(threads.map(compile_one, (each for each in programs if each.kernel_launches)))
        return Outcome()

    def compile(self, slot: int, program: Program, target: Target) -> Outcome:
        self._runs.pop(slot, None)
        self._executables[slot] = Executable(self._device, program, target)
        return Outcome()

    def check(self, slot: int, build_seconds: float, run_seconds: float) -> Outcome:
        """Run and check a program. The time limits are for PoCL, which compiles at first launch."""
        assert self._checker
        check = partial(self._checker.check, self._executables[slot])
        if self._device.info.runtime == pocl.PLATFORM:
            with pocl.threads.roaming():
                limits = build_seconds, run_seconds
                buffers, fault = pocl.first_launch.within(self._device, check, *limits)
        else:
            buffers, fault = check()
        self._runs[slot] = partial(self._executables[slot].run, buffers)
        return Outcome(error=ErrorNumber.WRONG_ANSWER, message=fault) if fault else Outcome()

    def time(self, slot: int, duration: float, best: float) -> Outcome:
        assert self._checker
        median_of: Callable[[int], float] = partial(self._device.time, self._runs[slot])
        if self._checker.case.in_place:
            median_of = restoring(median_of, self._checker.restore)
        return Outcome(timed(median_of, duration, best))


_session = cache(Session)


def answer(device_id: str, request: str, *arguments: Any) -> Outcome | MachineError:
    try:
        outcome: Outcome = getattr(_session(device_id), request)(*arguments)
        return outcome
    except MachineError as error:
        return error
    except InvalidConfig as error:
        return Outcome(error=ErrorNumber.INVALID_CONFIG, message=str(error))
    except BuildTimeout as error:
        return Outcome(error=ErrorNumber.BUILD_TIMEOUT, message=str(error))
    except RunTimeout as error:
        return Outcome(error=ErrorNumber.RUN_TIMEOUT, message=str(error))
    except CompileError as error:
        is_too_big = _BEYOND_THE_DEVICE.search(str(error))
        number = ErrorNumber.INVALID_CONFIG if is_too_big else ErrorNumber.DEVICE_COMPILE
        return Outcome(error=number, message=str(error))
    except Error as error:
        return Outcome(error=ErrorNumber.RUNTIME, message=str(error))


class InThisProcess:
    """This replaces `Subprocess` where no other process may use the device. It has no timeout."""

    def __init__(self) -> None:
        self.is_alive = True

    def call(self, function: Callable[..., T], *arguments: Any, timeout: float) -> T:
        return function(*arguments)

    def kill(self) -> None:
        self.is_alive = False
        _session.cache_clear()
