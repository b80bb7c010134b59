"""A runner drives one device through workers, which compile in parallel and time one at a time.

A GPU has one worker, which compiles on several threads: each process's context would take hundreds
of megabytes, and in exclusive-process mode only one can exist.
"""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from autotune import devices
from autotune.cores import usable_cores
from autotune.devices import DeviceInfo
from autotune.measure.batch import Batch, Outcome
from autotune.measure.case import AnyCase
from autotune.measure.function_case import FunctionCase
from autotune.measure.turns import is_decided, paired_medians, time_in_turns
from autotune.measure.worker import FunctionWorker, Worker
from autotune.ops.user.function import HOST

_MAX_WORKERS = 4
_TRIAL_SECONDS = 0.04  # A trial is timed for about this long.
_TURNS, _TURN_SECONDS = 15, 0.02  # These limit a re-measurement.

Prepared = list[tuple[Worker, Outcome]]  # Each program has its worker and the result of its check.


class Runner:
    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        count = min(_MAX_WORKERS, usable_cores()) if info.target.is_cpu else 1
        self._workers = [Worker(info) for _ in range(count)]
        # A function has one worker, since two calls at once might write the same files.
        self._function_workers = {
            each: FunctionWorker(each) for each in (info, *devices.discover("python")[0])
        }
        if info.id == HOST:  # It runs no kernel.
            self._workers = [self._function_workers[info]]

    def start_early(self) -> None:
        """Start the workers now, unless that would disturb another tuner's timing."""
        if not self.info.is_exclusive:  # This process may yet take the device for itself.
            with suppress(BlockingIOError), exclusive_use(self.info, wait=False):
                for worker in self._workers:
                    worker.start()

    def measure(self, batch: Batch, case: AnyCase) -> Iterator[tuple[int, Outcome]]:
        """Yield each program's position and outcome as soon as it is known."""
        # Each worker holds its own copy of the case, and a runtime of some size.
        room = self.info.memory_bytes // (4 * case.nbytes + 2**30)
        workers = self._workers[: max(1, room)]
        info = self.info
        if isinstance(case, FunctionCase):
            info = devices.discover("python")[0][0] if case.is_on_host else info
            workers = [self._function_workers[info]]
        elif not info.target.is_cpu:  # This needs only the host, so others may have the GPU.
            workers[0].precompile(batch)
        with exclusive_use(info):
            prepared = _prepare(batch, case, workers)
            yield from (_remeasure if batch.alternate else _time_each)(batch, case, prepared)

    def close(self) -> None:
        for worker in (*self._workers, *self._function_workers.values()):
            worker.close()


def _prepare(batch: Batch, case: AnyCase, workers: list[Worker]) -> Prepared:
    slots, prepared = iter(range(len(batch.programs))), {}

    def take_work(worker: Worker) -> None:
        for slot in slots:
            prepared[slot] = worker, worker.prepare(batch, case, slot)

    with ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(take_work, workers))
    return [prepared[slot] for slot in sorted(prepared)]


def _time_each(batch: Batch, case: AnyCase, prepared: Prepared) -> Iterator[tuple[int, Outcome]]:
    best = batch.best
    for slot, (worker, checked) in enumerate(prepared):
        outcome = checked if checked.error else worker.time(batch, case, slot, _TRIAL_SECONDS, best)
        best = min(best, outcome.seconds)
        yield slot, outcome


def _remeasure(batch: Batch, case: AnyCase, prepared: Prepared) -> Iterator[tuple[int, Outcome]]:
    outcomes = [checked for _, checked in prepared]

    def sample(slot: int) -> float:
        if not outcomes[slot].error:  # A program that has failed gets no further turn.
            outcomes[slot] = prepared[slot][0].time(batch, case, slot, _TURN_SECONDS, batch.best)
        return outcomes[slot].seconds

    def working(samples: list[list[float]]) -> list[list[float]]:
        return [each for each, outcome in zip(samples, outcomes, strict=True) if not outcome.error]

    samples = time_in_turns(range(len(prepared)), sample, _TURNS, lambda s: is_decided(working(s)))
    slots = [slot for slot, outcome in enumerate(outcomes) if not outcome.error]
    for slot, seconds in zip(slots, paired_medians(working(samples)), strict=True):
        outcomes[slot] = replace(outcomes[slot], seconds=seconds)
    yield from enumerate(outcomes)


@contextmanager
def exclusive_use(info: DeviceInfo, *, wait: bool = True) -> Iterator[None]:
    """Keep this user's other tuners off the device. All CPU devices count as one."""
    # The lock is not named by the GPU's number, which CUDA_VISIBLE_DEVICES can change.
    name = (
        "cpu" if info.target.is_cpu else info.uuid or info.target.model + info.id.partition(":")[2]
    )
    with Path(tempfile.gettempdir(), f"autotune-{os.getuid()}-{name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
