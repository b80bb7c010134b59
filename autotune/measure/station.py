"""One device and its workers. They compile side by side, then time one at a time."""

import fcntl
import os
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from autotune.devices import DeviceInfo
from autotune.measure.batch import Batch, Outcome
from autotune.measure.check import Case
from autotune.measure.seat import Seat

_MAX_WORKERS = 4
_TRIAL_SECONDS = 0.04  # how long a candidate is timed for
_TURNS, _TURN_SECONDS = 9, 0.02  # and a finalist


class Station:
    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self._seats = [Seat(info) for _ in range(min(_MAX_WORKERS, os.cpu_count() or 1))]

    def measure(self, batch: Batch, case: Case) -> Iterator[tuple[int, Outcome]]:
        """Each program's position and outcome, as soon as it is known."""
        # Each worker holds its own copy of the case, and a GPU context of some size.
        room = self.info.memory_bytes // (4 * case.nbytes + 2**30)
        seats = self._seats[: max(1, room)]
        with _turn_on(self.info):
            ready: dict[int, Seat] = {}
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
        self, batch: Batch, case: Case, seats: list[Seat]
    ) -> list[tuple[int, Seat, Outcome]]:
        slots = iter(range(len(batch.programs)))

        def take_work(seat: Seat) -> list[tuple[int, Seat, Outcome]]:
            return [(slot, seat, seat.prepare(batch, case, slot)) for slot in slots]

        with ThreadPoolExecutor(len(seats)) as threads:
            return [each for done in threads.map(take_work, seats) for each in done]


def _time_each(batch: Batch, case: Case, ready: dict[int, Seat]) -> Iterator[tuple[int, Outcome]]:
    best = batch.best
    for slot, seat in ready.items():
        outcome = seat.time(batch, case, slot, _TRIAL_SECONDS, best)
        best = min(best, outcome.seconds)
        yield slot, outcome


def _time_in_turns(
    batch: Batch, case: Case, ready: dict[int, Seat]
) -> Iterator[tuple[int, Outcome]]:
    samples: dict[int, list[Outcome]] = {slot: [] for slot in ready}
    for _ in range(_TURNS):
        for slot, taken in samples.items():
            if not any(outcome.error for outcome in taken):
                taken.append(ready[slot].time(batch, case, slot, _TURN_SECONDS, batch.best))
    for slot, taken in samples.items():
        median = statistics.median(outcome.seconds for outcome in taken)
        yield slot, taken[-1] if taken[-1].error else replace(taken[-1], seconds=median)


@contextmanager
def _turn_on(info: DeviceInfo) -> Iterator[None]:
    """Keep this user's other tuners off the device. All CPU devices are the same cores."""
    name = "cpu" if info.target.is_cpu else info.target.model + info.id.partition(":")[2]
    with Path(tempfile.gettempdir(), f"autotune-{os.getuid()}-{name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
