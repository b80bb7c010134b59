"""This module runs inside a worker's process, where it checks and times a Python function."""

import ctypes
import inspect
import json
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from numbers import Real
from time import monotonic
from typing import Any

import numpy as np

from autotune import devices
from autotune.devices.device import wall_time
from autotune.devices.module_api import ModuleDevice
from autotune.errors import Error, MachineError
from autotune.measure.batch import Outcome
from autotune.measure.effects import Effects, copied, walk
from autotune.measure.function_case import FunctionCase
from autotune.measure.timing import restoring, timed
from autotune.ops.user.function import Call, as_config
from autotune.ops.user.values import is_array
from autotune.plan import Program
from autotune.records import ErrorNumber
from autotune.space import Config

_M_PERTURB = -6  # This is glibc's setting that fills memory as it is allocated and freed.
_CACHED_BLOCKS = 8  # NumPy and malloc each keep seven freed blocks of a small size.
_MOST_TIMER_CALLS = 9


class FunctionSession:
    """Each call gets arguments that no earlier call has changed."""

    def __init__(self, case: FunctionCase, device_id: str) -> None:
        self._case, self._device_id = case, device_id
        self._time: Callable[[Callable[[], object], int], float] = wall_time
        self._current: Callable[[], AbstractContextManager[None]] = nullcontext
        if not case.is_on_host:
            device = devices.open_device(devices.require_device(None, device_id)[1])
            assert isinstance(device, ModuleDevice)
            self._time, self._current = device.time, device.current
        self._right: Effects | None = None
        self._is_spoiled = False  # A call has changed the arguments.
        self._changed: dict[str, list[str]] = {}  # Each config changes these arguments.
        with self._current():
            fields, self._definitions = case.code.copy(device_id)
        self._call = Call(**fields)
        self._start_from([])

    def clear_outputs(self) -> None:
        """An output that holds an earlier call's answer would let a config that skips it pass.

        An array is known for such an output if the first values write it once it is zeroed.
        """
        first, outputs = self._with(self._case.first), []
        if self._effects(first).shows_work:
            return
        arrays = [name for name, each in walk(self._named()) if is_array(each)]
        for name in arrays:
            with suppress(Exception):  # It is read-only, or an input that must not be zero.
                self._start_from([name])
                outputs += [name] if name in self._effects(first).changed else []
        self._start_from(outputs)

    def expect(self) -> None:
        """Find the right answer, from the reference or from the first values."""
        self._right = self._effects(self._call.reference or self._with(self._case.first))

    def check(self, config: Config) -> str | None:
        """Call the function, which also lets it compile, and describe any wrong effect."""
        assert self._right
        effects = self._effects(self._with(config))
        self._changed[str(config)] = effects.changed
        return effects.fault(self._right, self._call.tolerance, self._case.has_reference)

    def median(self, config: Config, calls: int) -> float:
        """Return the median time of a config that has been checked."""
        function, changed = self._with(config), self._changed[str(config)]
        is_in_place = any(name in self._before for name in changed)

        def call() -> Any:
            return function(*self._args, **self._kwargs)

        with self._current():
            if self._is_spoiled:
                self._renew()
            if (
                changed and not is_in_place
            ):  # It fills a cache in an argument, perhaps by compiling.
                call()
            if self._call.timer:  # It makes as many calls as it likes, so it is asked only once.
                seconds = _positive(self._call.timer(call, self._call.values(config)))
            elif is_in_place:
                seconds = restoring(partial(self._time, call), self._renew)(calls)
            else:
                seconds = self._time(call, calls)
        self._is_spoiled = is_in_place
        return seconds

    def seconds(self, config: Config, duration: float, best: float) -> float:
        if not self._call.timer:
            return timed(partial(self.median, config), duration, best)
        times, deadline = list[float](), monotonic() + duration
        while not times or (len(times) < _MOST_TIMER_CALLS and monotonic() < deadline):
            times.append(self.median(config, 1))
        return statistics.median(times)

    def _with(self, config: Config) -> Callable[..., Any]:
        return partial(self._call.function, **self._call.values(config))

    def _start_from(self, cleared: list[str]) -> None:
        self._cleared = cleared
        with self._current():
            self._renew()
            self._before = copied(dict(walk(self._named())))

    def _renew(self) -> None:
        self._args, self._kwargs = self._case.arguments.copy(self._device_id, self._definitions)
        self._is_spoiled = False
        for name, array in walk(self._named()) if self._cleared else ():
            if name in self._cleared and hasattr(array, "set"):  # as in pycuda
                array.set(np.zeros(array.shape, array.dtype))
            elif name in self._cleared:
                array[...] = 0

    def _named(self) -> dict[str, Any]:
        names: list[str] = []
        with suppress(TypeError, ValueError):
            parameters = inspect.signature(self._call.function).parameters.values()
            names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
        names += [f"args[{place}]" for place in range(len(self._args))]
        return dict(zip(names, self._args, strict=False), **self._kwargs)

    def _effects(self, function: Callable[..., Any]) -> Effects:
        with self._current():
            self._renew()
            self._is_spoiled = True
            with self._stale_memory_spoiled():
                result = function(*self._args, **self._kwargs)
            if isinstance(result, Iterator):
                raise Error("it returns an iterator, so a call does none of the work")
            return Effects.of(result, self._named(), self._before)

    @contextmanager
    def _stale_memory_spoiled(self) -> Iterator[None]:
        """An `empty` array often gets the memory of the last answer, and so would look right."""
        results = self._right.result.values() if self._right else ()
        for each in (each for each in results if isinstance(each, np.ndarray)):
            count = _CACHED_BLOCKS if each.nbytes < 2048 else 1
            decoys = [np.full(each.nbytes, 0xFF, np.uint8) for _ in range(count)]
            if not self._case.is_on_host:
                decoys += [self._case.arguments.like_its_gpu_arrays(decoys[0], self._device_id)]
            del decoys
        mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
        if mallopt:
            mallopt(_M_PERTURB, 0x81)
        try:
            yield
        finally:
            if mallopt:
                mallopt(_M_PERTURB, 0)


def _positive(seconds: Any) -> float:
    if not (isinstance(seconds, Real) and 0 < float(seconds) < math.inf):
        raise Error(f"timer= must return seconds above 0, not {seconds!r}")
    return float(seconds)


class _Requests:
    """Each method is a request that the parent can make. Configs are held in numbered slots."""

    def __init__(self, device_id: str) -> None:
        self._device_id, self._configs = device_id, dict[int, Config]()

    def load(self, case: FunctionCase) -> Outcome:
        self._session = FunctionSession(case, self._device_id)
        return Outcome()

    def clear_outputs(self) -> Outcome:
        self._session.clear_outputs()
        return Outcome()

    def expect(self) -> Outcome:
        self._session.expect()
        return Outcome()

    def check(self, slot: int, program: Program) -> Outcome:
        self._configs[slot] = as_config(json.loads(program.source)["config"])
        fault = self._session.check(self._configs[slot])
        return Outcome(error=ErrorNumber.WRONG_ANSWER, message=fault) if fault else Outcome()

    def time(self, slot: int, duration: float, best: float) -> Outcome:
        return Outcome(self._session.seconds(self._configs[slot], duration, best))


_requests = cache(_Requests)


def answer(device_id: str, request: str, *arguments: Any) -> Outcome | MachineError:
    try:
        outcome: Outcome = getattr(_requests(device_id), request)(*arguments)
        return outcome
    except MachineError as error:
        return error
    except (Exception, SystemExit) as error:
        return Outcome(error=ErrorNumber.RUNTIME, message=explained(error))


def explained(error: BaseException) -> str:
    """A compiler that failed has its reasons in its `stderr`."""
    text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    report = getattr(error, "stderr", None) or ""
    report = report.decode(errors="replace") if isinstance(report, bytes) else str(report)
    return f"{text} {report}".strip()
