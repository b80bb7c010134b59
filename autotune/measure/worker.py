"""The parent controls each worker's process from here, and replaces it whenever it is lost."""

import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from autotune import devices, disk
from autotune.devices import DeviceInfo, pocl
from autotune.errors import DeviceError, Error, MachineError
from autotune.measure import function_session, session
from autotune.measure.batch import Batch, Outcome
from autotune.measure.case import AnyCase
from autotune.measure.check import OVERRUN
from autotune.measure.function_case import FunctionCase
from autotune.plan import LibraryCall
from autotune.process import Killed, Subprocess, TimedOut
from autotune.records import ErrorNumber

_LOAD_TIMEOUT = 300
_COMPILE_GRACE = 10  # A compiler's first use in a process is slow.
_LIBRARY_GRACE = 300  # CLBlast compiles all its kernels at the first call.
_CHECKED_BYTES_PER_SECOND = 5e7
_PROBE_SECONDS, _PROBE_CALLS = 2, 20  # A solver may never converge on zeros, so a probe gets these.
_FATAL = (ErrorNumber.RUNTIME, ErrorNumber.BUILD_TIMEOUT, ErrorNumber.RUN_TIMEOUT)
_VARIABLES = {"GOMP_SPINCOUNT": "10000"}  # Idle threads must not spin into another's turn.


class Worker:
    _answer = staticmethod(session.answer)

    def __init__(self, info: DeviceInfo) -> None:
        self._info = info
        self._process: Subprocess | session.InThisProcess | None = None
        # The process holds one case, and in each slot one program of the batch named here.
        self._case: AnyCase | None = None
        self._slots: dict[int, Batch] = {}
        self._spent: dict[int, float] = {}
        self._is_closed = False
        self._lock = threading.Lock()

    def precompile(self, batch: Batch) -> None:
        """Compile a whole batch. If this hangs or crashes, `prepare` finds the guilty program."""
        self.start()
        timeout = batch.timeout + _COMPILE_GRACE + len(batch.programs)
        self._ask("precompile", batch.programs, batch.target, timeout=timeout)

    def prepare(self, batch: Batch, case: AnyCase, slot: int) -> Outcome:
        """Compile a program, run it once and check it."""
        return self._retried(slot, lambda: self._prepare(batch, case, slot))

    def time(self, batch: Batch, case: AnyCase, slot: int, duration: float, best: float) -> Outcome:
        def attempt() -> Outcome:
            # The program may have gone with a process that another program killed.
            if (outcome := self._prepare(batch, case, slot)).error:
                return outcome
            return self._ask("time", slot, duration, best, timeout=batch.timeout + 100 * duration)

        return self._retried(slot, attempt)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._process:
                self._process.kill()

    def _retried(self, slot: int, attempt: Callable[[], Outcome]) -> Outcome:
        outcome = attempt()
        if outcome.error == ErrorNumber.UNKNOWN:  # The process was killed from outside.
            outcome = attempt()
        return replace(outcome, spent=self._spent.get(slot, 0))

    def _prepare(self, batch: Batch, case: AnyCase, slot: int) -> Outcome:
        if (outcome := self._load(case)).error or self._slots.get(slot) is batch:
            return outcome
        start, program, timeout = time.monotonic(), batch.programs[slot], batch.timeout
        calls_library = any(isinstance(each, LibraryCall) for each in program.launches)
        grace = _LIBRARY_GRACE if calls_library else _COMPILE_GRACE
        outcome = self._ask("compile", slot, program, batch.target, timeout=timeout + grace)
        if not outcome.error:
            build, run = timeout + grace, timeout + 1 + case.nbytes / _CHECKED_BYTES_PER_SECOND
            limit = build + run if self._info.runtime == pocl.PLATFORM else run
            outcome = self._ask("check", slot, build, run, timeout=limit)
        if not outcome.error:
            self._slots[slot] = batch
        self._spent[slot] = time.monotonic() - start
        return outcome

    def start(self) -> None:
        with self._lock:
            self._require_open()
            if not self._process or not self._process.is_alive:
                self._process, self._case = self._new_process(), None

    def _load(self, case: AnyCase) -> Outcome:
        self.start()
        if self._case is case:
            return Outcome()
        self._slots.clear()
        outcome = self._ask("load", case, timeout=_LOAD_TIMEOUT)
        if outcome.error not in (ErrorNumber.NONE, ErrorNumber.UNKNOWN):
            raise DeviceError(f"cannot measure on {self._info.id}: {outcome.message}")
        self._case = case
        return outcome

    def _new_process(self) -> Subprocess | session.InThisProcess:
        if devices.is_reserved_here(self._info):
            return session.InThisProcess()
        # Each worker has its own caches, which spares the user's and keeps PoCL's builds apart.
        return Subprocess(
            _VARIABLES, quiet=True, own_caches=True, modules=[self._answer.__module__]
        )

    def _ask(self, request: str, *arguments: Any, timeout: float) -> Outcome:
        assert self._process
        try:
            outcome = self._process.call(
                self._answer, self._info.id, request, *arguments, timeout=timeout
            )
        except MachineError:
            raise
        except Error as failure:
            outcome = Outcome(error=_error_number(request, failure), message=str(failure))
        self._require_open()
        if isinstance(outcome, MachineError):
            raise outcome
        if outcome.error:
            disk.require_room(tempfile.gettempdir())
        if self._is_fatal(outcome):
            self._process.kill()
        return outcome

    def _is_fatal(self, outcome: Outcome) -> bool:
        """After these the worker's memory or context may be damaged, or its device still busy."""
        return outcome.error in _FATAL or outcome.message.startswith(OVERRUN)

    def _require_open(self) -> None:
        if self._is_closed:
            raise DeviceError("measuring has been stopped")


class FunctionWorker(Worker):
    """A function compiles, if at all, within its first call, which therefore has longer."""

    _answer = staticmethod(function_session.answer)
    # A case cannot bear zeros in these arrays. With None, its first values fail as it is.
    _spared: tuple[FunctionCase, list[str] | None] | None = None
    _unanswered: tuple[FunctionCase, Outcome] | None = None

    def rehearse(self, case: FunctionCase) -> list[str] | None:
        """Return what another process must spare to survive `find_outputs`, or None if it can't."""
        self._set_up(case, _LOAD_TIMEOUT)
        return self._spared_of(case)

    def _spared_of(self, case: FunctionCase) -> list[str] | None:
        return self._spared[1] if self._spared and self._spared[0] is case else []

    def _prepare(self, batch: Batch, case: AnyCase, slot: int) -> Outcome:
        assert isinstance(case, FunctionCase)
        limit = batch.timeout + _COMPILE_GRACE + case.nbytes / _CHECKED_BYTES_PER_SECOND
        if (outcome := self._set_up(case, limit)).error:
            return outcome
        if self._slots.get(slot) is batch:
            return Outcome()
        start = time.monotonic()
        outcome = self._ask("check", slot, batch.programs[slot], timeout=limit)
        if not outcome.error:
            self._slots[slot] = batch
        self._spent[slot] = time.monotonic() - start
        return outcome

    def _set_up(self, case: FunctionCase, limit: float) -> Outcome:
        if self._unanswered and self._unanswered[0] is case:
            return self._unanswered[1]
        self.start()
        if self._case is case:
            return Outcome()
        if (outcome := self._load(case)).error:
            return outcome
        self._case = None
        if not self._survives_probes(case, limit):
            return self._set_up(case, limit)
        limit = max(limit, _LOAD_TIMEOUT) if case.has_reference else limit
        outcome = self._ask("expect", timeout=limit)
        if not outcome.error:
            self._case = case
        elif case.has_reference or outcome.error == ErrorNumber.UNKNOWN:
            raise Error(case.without_answer(outcome.message))
        else:
            outcome = replace(outcome, is_of_first_values=True)
            self._unanswered = case, outcome
        return outcome

    def _survives_probes(self, case: FunctionCase, limit: float) -> bool:
        """If a step fails, note it for the next attempt to leave out."""
        if (spared := self._spared_of(case)) is None:
            return True
        start = time.monotonic()
        if (outcome := self._ask("find_outputs", spared, timeout=limit)).error:
            self._spared = case, None
            return False
        patience = min(limit, _PROBE_SECONDS + _PROBE_CALLS * (time.monotonic() - start))
        while array := outcome.message:
            if (outcome := self._ask("probe", timeout=patience)).error:
                self._spared = case, [*spared, array]
                return False
        return True

    def _new_process(self) -> Subprocess | session.InThisProcess:
        """It must run as the user's process does, with the same logs, caches and variables."""
        if devices.is_reserved_here(self._info):
            return session.InThisProcess()
        return Subprocess(quiet=True, modules=[self._answer.__module__])

    def _is_fatal(self, outcome: Outcome) -> bool:
        """On the host an exception leaves the process sound, and what it compiled is kept."""
        return not self._info.target.is_cpu and super()._is_fatal(outcome)


def _error_number(request: str, failure: Error) -> ErrorNumber:
    if isinstance(failure, Killed):
        return ErrorNumber.UNKNOWN
    if isinstance(failure, TimedOut):
        return ErrorNumber.BUILD_TIMEOUT if request == "compile" else ErrorNumber.RUN_TIMEOUT
    return ErrorNumber.DEVICE_COMPILE if request == "compile" else ErrorNumber.RUNTIME
