"""This module runs inside a worker's process, where it checks and times a Python function."""

import ctypes
import inspect
import json
import math
import statistics
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from numbers import Real
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from autotune import devices
from autotune.devices.device import wall_time
from autotune.devices.module_api import ModuleDevice
from autotune.errors import Error, MachineError
from autotune.measure.array_copies import ArrayCopies, can_copy, overwrite, wait_for_gpus
from autotune.measure.batch import Outcome
from autotune.measure.effects import Effects, Leaves, copied, walk
from autotune.measure.function_case import FunctionCase
from autotune.measure.timing import restoring, timed
from autotune.ops.user.fingerprint import reached
from autotune.ops.user.function import Call, as_config
from autotune.ops.user.values import is_array, parts
from autotune.plan import Program
from autotune.records import ErrorNumber
from autotune.space import Config

_M_PERTURB = -6  # This is glibc's setting that fills memory as it is allocated and freed.
_CACHED_BLOCKS = 8  # NumPy and malloc each keep seven freed blocks of a small size.
_MOST_TIMER_CALLS = 9
_MOST_PROBES = 16


class _Start(NamedTuple):
    """A call starts from the arguments as they were given, but for these zeroed arrays."""

    zeroed: Sequence[str]
    before: Leaves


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
        self._rights: list[tuple[_Start, Effects]] = []
        self._outputs: list[str] = []  # These arrays are written, but held the answer already.
        self._written: set[str] = set()  # The first values write these.
        # Outputs that are not arguments are kept here, each with its values at the start.
        self._outside: dict[str, tuple[Any, Any]] = {}
        self._is_spoiled = False  # A call has changed the arguments.
        self._changed: dict[str, list[str]] = {}  # Each config changes these arguments.
        with self._current():
            fields, self._definitions = case.code.copy(device_id)
        self._call = Call(**fields)

    def find_outputs(self, spared: Collection[str] = ()) -> Iterator[str]:
        """An output that holds an earlier call's answer would let a config that skips it pass.

        So each array but the `spared` is zeroed in turn. Its name is yielded first, since the
        function may then crash or hang. An array that is no argument may be scratch. It counts if
        it is returned, or if the function has no other effect.
        """
        named = reached(self._call.function).items()
        held = {name: each for pair in named for name, each in parts(*pair) if can_copy(each)}
        with self._current():
            copies = ArrayCopies([*held.values()]).made(self._device_id)
        self._outside = outside = {n: (held[n], e) for n, e in zip(held, copies, strict=True)}
        try:
            effects = self._effects(self._with(self._case.first), self._start())
        finally:
            self._outside = {}
        self._outside = {name: outside[name] for name in effects.returned if name in outside}
        yield from self._probe([*effects.changed, *spared])
        if effects.is_void and not self._outputs and outside.keys() >= {*effects.changed}:
            self._outside = outside
            yield from self._probe([*effects.changed, *spared])
        self._written = written = {*effects.changed, *self._outputs}
        self._outside = {name: each for name, each in self._outside.items() if name in written}

    def _probe(self, skipped: list[str]) -> Iterator[str]:
        """An array is an output if the first values write it once it is zeroed."""
        arrays = [n for n, each in walk(self._named()) if is_array(each) and n not in skipped]
        for name in sorted(arrays, key=len)[:_MOST_PROBES]:  # Arguments precede their attributes.
            yield name
            with suppress(Exception):  # It is an input that must not be zero.
                if name in self._effects(self._with(self._case.first), self._start([name])).changed:
                    self._outputs.append(name)
        self._start()  # This undoes the last zeroing of an array outside the arguments.

    def expect(self) -> None:
        """Find the right answers, from the reference or from the first values."""
        right = self._call.reference or self._with(self._case.first)
        for zeroed in ([], self._outputs) if self._outputs else ([],):
            start = self._start(zeroed)
            self._rights.append((start, self._effects(right, start)))

    def check(self, config: Config) -> str | None:
        """Call the function, which also lets it compile, and describe any wrong effect."""
        assert self._rights
        for start, right in self._rights:
            effects = self._effects(self._with(config), start, self._outputs)
            self._changed[str(config)] = effects.changed
            if fault := effects.fault(right, self._call.tolerance, self._case.has_reference):
                return fault
            if fault := self._misplaced(effects, right):
                return fault
        return None

    def _misplaced(self, effects: Effects, right: Effects) -> str | None:
        """A reference's result does not say which argument should hold it. The first values do."""
        changed = {*effects.changed}
        is_paired = effects.is_void and not right.is_void and len(changed) == len(self._written)
        if is_paired and changed != self._written:
            return f"it writes {min(changed - self._written)}, not {min(self._written - changed)}"
        return None

    def median(self, config: Config, calls: int) -> float:
        """Return the median time of a config that has been checked."""
        function, changed = self._with(config), self._changed[str(config)]
        is_in_place = any(name in self._rights[0][0].before for name in changed)
        waits = self._case.is_on_host and not self._call.timer

        def call() -> Any:
            result = function(*self._args, **self._kwargs)
            if waits:
                wait_for_gpus()
            return result

        with self._current():
            if self._is_spoiled:
                self._renew()
            if changed and not is_in_place:  # It fills a cache in an argument, as by compiling.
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

    def _start(self, zeroed: Sequence[str] = ()) -> _Start:
        with self._current():
            self._renew(zeroed)
            return _Start(zeroed, copied(dict(walk(self._named()))))

    def _renew(self, zeroed: Sequence[str] = ()) -> None:
        self._args, self._kwargs = self._case.arguments.copy(self._device_id, self._definitions)
        self._is_spoiled = False
        for array, values in self._outside.values():
            overwrite(array, values)
        for name, array in walk(self._named()) if zeroed else ():
            if name in zeroed:
                overwrite(array, 0)

    def _named(self) -> dict[str, Any]:
        names: list[str] = []
        with suppress(TypeError, ValueError):
            parameters = inspect.signature(self._call.function).parameters.values()
            names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
        names += [f"args[{place}]" for place in range(len(self._args))]
        outside = {name: array for name, (array, _) in self._outside.items()}
        return dict(zip(names, self._args, strict=False), **self._kwargs) | outside

    def _effects(
        self, function: Callable[..., Any], start: _Start, outputs: Sequence[str] = ()
    ) -> Effects:
        with self._current():
            self._renew(start.zeroed)
            self._is_spoiled = True
            with self._stale_memory_spoiled():
                result = function(*self._args, **self._kwargs)
            if isinstance(result, Iterator | AsyncIterator | Awaitable):
                raise Error("it returns an iterator or an awaitable, so a call leaves work undone")
            return Effects.of(result, self._named(), start.before, outputs)

    @contextmanager
    def _stale_memory_spoiled(self) -> Iterator[None]:
        """An `empty` array often gets the memory of the last answer, and so would look right."""
        results = self._rights[0][1].result.values() if self._rights else ()
        for each in (each for each in results if isinstance(each, np.ndarray)):
            count = _CACHED_BLOCKS if each.nbytes < 2048 else 1
            decoys = [np.full(each.nbytes, 0xFF, np.uint8) for _ in range(count)]
            if not self._case.is_on_host:
                decoys += [self._case.arguments.arrays.uploaded_alike(decoys[0], self._device_id)]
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

    def find_outputs(self, spared: Collection[str]) -> Outcome:
        self._probes = self._session.find_outputs(spared)
        return self.probe()

    def probe(self) -> Outcome:
        """The message names the array that the next probe will zero, if there is one."""
        return Outcome(message=next(self._probes, ""))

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
