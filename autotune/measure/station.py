"""One device and its workers. They compile side by side, then time one at a time."""

import fcntl
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from autotune.devices import DeviceInfo
from autotune.errors import DeviceError
from autotune.measure.batch import Batch, Outcome
from autotune.measure.check import OVERRUN, Case
from autotune.measure.process import WorkerProcess
from autotune.records import ErrorNumber

_MAX_WORKERS = 4
_TRIAL_SECONDS = 0.04  # how long a candidate is timed for
_TURNS, _TURN_SECONDS = 9, 0.02  # and a finalist
_LOAD_TIMEOUT = 300
_COMPILE_GRACE = 10  # a compiler's first use in a process is slow
_CHECKED_BYTES_PER_SECOND = 5e7


class Station:
    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self._seats = [_Seat(info) for _ in range(min(_MAX_WORKERS, os.cpu_count() or 1))]

    def measure(self, batch: Batch, case: Case) -> Iterator[tuple[int, Outcome]]:
        """Each program's position and outcome, as soon as it is known."""
        # Each worker holds its own copy of the case, and a GPU context of some size.
        room = self.info.memory_bytes // (4 * case.nbytes + 2**30)
        seats = self._seats[: max(1, room)]
        with _turn_on(self.info):
            ready: dict[int, _Seat] = {}
            for slot, seat, outcome in self._prepare(batch, case, seats):
                if outcome.error:
                    yield slot, outcome
                else:
                    ready[slot] = seat
            timer = _time_in_turns if batch.alternate else _time_each
            yield from timer(batch, case, dict(sorted(ready.items())))

    def close(self) -> None:
        for seat in self._seats:
            seat.close()

    def _prepare(
        self, batch: Batch, case: Case, seats: list["_Seat"]
    ) -> list[tuple[int, "_Seat", Outcome]]:
        slots = iter(range(len(batch.programs)))

        def take_work(seat: _Seat) -> list[tuple[int, _Seat, Outcome]]:
            return [(slot, seat, seat.prepare(batch, case, slot)) for slot in slots]

        with ThreadPoolExecutor(len(seats)) as threads:
            return [each for done in threads.map(take_work, seats) for each in done]


def _time_each(
    batch: Batch, case: Case, ready: dict[int, "_Seat"]
) -> Iterator[tuple[int, Outcome]]:
    best = batch.best
    for slot, seat in ready.items():
        outcome = seat.time(batch, case, slot, _TRIAL_SECONDS, best)
        best = min(best, outcome.seconds)
        yield slot, outcome


def _time_in_turns(
    batch: Batch, case: Case, ready: dict[int, "_Seat"]
) -> Iterator[tuple[int, Outcome]]:
    samples: dict[int, list[Outcome]] = {slot: [] for slot in ready}
    for _ in range(_TURNS):
        for slot, taken in samples.items():
            if not any(outcome.error for outcome in taken):
                taken.append(ready[slot].time(batch, case, slot, _TURN_SECONDS, batch.best))
    for slot, taken in samples.items():
        median = statistics.median(outcome.seconds for outcome in taken)
        yield slot, taken[-1] if taken[-1].error else replace(taken[-1], seconds=median)


class _Seat:
    """A worker that is replaced whenever it is lost, and what it holds."""

    def __init__(self, info: DeviceInfo) -> None:
        self._info = info
        self._worker: WorkerProcess | None = None
        self._workload_key: str | None = None
        self._held: dict[int, tuple[Batch, float]] = {}  # by slot, with the seconds spent on it
        self._is_closed = False
        self._lock = threading.Lock()

    def prepare(self, batch: Batch, case: Case, slot: int) -> Outcome:
        """Compile a program, run it once and check it."""
        worker, start = self._loaded(batch.workload_key, case), time.monotonic()
        program, timeout = batch.programs[slot], batch.timeout
        outcome = worker.ask(
            "compile", slot, program, batch.target, timeout=timeout + _COMPILE_GRACE
        )
        if not outcome.error:
            allowance = 1 + case.nbytes / _CHECKED_BYTES_PER_SECOND
            outcome = worker.ask("check", slot, timeout=timeout + allowance)
        self._held[slot] = batch, time.monotonic() - start
        return self._settled(outcome, slot)

    def time(self, batch: Batch, case: Case, slot: int, duration: float, best: float) -> Outcome:
        is_held = (
            self._worker and self._worker.is_alive and self._held.get(slot, [None])[0] is batch
        )
        if not is_held and (outcome := self.prepare(batch, case, slot)).error:
            return outcome  # it had gone with a worker that another program killed
        assert self._worker
        timeout = batch.timeout + 100 * duration
        return self._settled(self._worker.ask("time", slot, duration, best, timeout=timeout), slot)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._worker:
                self._worker.kill()

    def _settled(self, outcome: Outcome, slot: int) -> Outcome:
        # After these the worker's memory or context may be damaged.
        if outcome.error == ErrorNumber.RUNTIME or outcome.message.startswith(OVERRUN):
            assert self._worker
            self._worker.kill()
        return replace(outcome, spent=self._held[slot][1])

    def _loaded(self, workload_key: str, case: Case) -> WorkerProcess:
        with self._lock:
            if self._is_closed:
                raise DeviceError("measuring has been stopped")
            if not self._worker or not self._worker.is_alive:
                self._worker, self._workload_key = WorkerProcess(self._info.id), None
        if self._workload_key != workload_key:
            self._held.clear()
            if (outcome := self._worker.ask("load", case, timeout=_LOAD_TIMEOUT)).error:
                raise DeviceError(f"cannot measure on {self._info.id}: {outcome.message}")
            self._workload_key = workload_key
        return self._worker


@contextmanager
def _turn_on(info: DeviceInfo) -> Iterator[None]:
    """Keep this user's other tuners off the device. All CPU devices are the same cores."""
    name = "cpu" if info.target.is_cpu else info.target.model + info.id.partition(":")[2]
    with Path(tempfile.gettempdir(), f"autotune-{os.getuid()}-{name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
