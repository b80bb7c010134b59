"""The loop that keeps a pool's devices busy until the budget is spent."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from autotune.measure.batch import Batch, Outcome, Pool
from autotune.ops.workload import Workload
from autotune.search.budget import most_promising
from autotune.search.job import Job
from autotune.search.landscape import Candidate
from autotune.search.settings import Settings
from autotune.search.strategy import BATCH

DEFAULT_TRIALS, DEFAULT_TRIALS_EACH = 128, 32


@dataclass
class _Errand:
    job: Job
    candidates: list[Candidate]
    batch: Batch
    started: float = field(default_factory=time.monotonic)
    outcomes: dict[int, Outcome] = field(default_factory=dict)


class Run:
    def __init__(self, workloads: list[Workload], pool: Pool, settings: Settings) -> None:
        self._started = time.monotonic()
        self.pool, self.settings = pool, settings
        counts = Counter(workload.key for workload in workloads)
        self.jobs = {
            key: Job(workload.bare(), counts[key], pool.target, pool.info, settings)
            for key, workload in {workload.key: workload for workload in workloads}.items()
        }
        self.budget = settings.trials
        if settings.trials is None and settings.time is None:
            self.budget = max(DEFAULT_TRIALS, DEFAULT_TRIALS_EACH * len(self.jobs))
        self._resumed = self.trials
        self._errands: dict[int, _Errand] = {}
        self._batch_seconds = 0.0  # the shortest so far: the first also starts the workers
        self._relearn_at = self.trials + 2 * BATCH

    @property
    def trials(self) -> int:
        return sum(len(job.trials) for job in self.jobs.values())

    @property
    def new_trials(self) -> int:
        return self.trials - self._resumed

    @property
    def seconds_left(self) -> float:
        """An estimate; infinite until there is something to go by."""
        elapsed = time.monotonic() - self._started
        left = (self.settings.time or math.inf) - elapsed
        if self.budget and self.new_trials:
            left = min(left, (self.budget - self.trials) * elapsed / self.new_trials)
        return max(left, 0)

    def finish(self, on_record: Callable[["Run"], None]) -> None:
        self._keep_busy(self._submit_trials, on_record)
        waiting = list(self.jobs.values())

        def submit_finalists() -> bool:
            while waiting:
                job = waiting.pop(0)
                if finalists := job.finalists():
                    self._submit(job, finalists, alternate=True)
                    return True
            return False

        self._keep_busy(submit_finalists, on_record)

    def _keep_busy(self, submit: Callable[[], bool], on_record: Callable[["Run"], None]) -> None:
        while True:
            while self.pool.has_idle_device() and submit():
                pass
            if not self._errands:
                return
            self._receive()
            on_record(self)

    def _submit_trials(self) -> bool:
        jobs = list(self.jobs.values())
        taken = self.trials + sum(len(job.in_flight) for job in jobs)
        remaining = None if self.budget is None else self.budget - taken
        if (remaining is not None and remaining <= 0) or self._is_out_of_time():
            return False
        if len(jobs) > 1 and self.trials >= self._relearn_at:
            self._relearn_at = 2 * self.trials
            for job in jobs:
                job.relearn()
        while willing := [job for job in jobs if job.wants_trials]:
            job = most_promising(willing)
            count, share = BATCH, None
            if remaining is not None:
                # Leave a trial for each workload that has had none.
                untried = sum(not (each.records or each.in_flight) for each in willing)
                count = max(1, min(BATCH, remaining // max(untried, 1)))
                share = max(count, remaining // len(willing))
            if candidates := job.propose(count, share):
                job.in_flight.update(candidates)
                self._submit(job, candidates, alternate=False)
                return True
        return False

    def _is_out_of_time(self) -> bool:
        if self.settings.time is None or not (self.new_trials or self._errands):
            return False
        # One more batch, and then one of finalists for each workload that has had trials.
        batches = 1 + sum(len(job.records) > job.resumed for job in self.jobs.values())
        return time.monotonic() - self._started + batches * self._batch_seconds > self.settings.time

    def _submit(self, job: Job, candidates: list[Candidate], alternate: bool) -> None:
        programs = [job.program(candidate) for candidate in candidates]
        best = job.best.seconds if job.best else math.inf
        batch = Batch(self.pool.target, programs, self.settings.timeout, best, alternate)
        self._errands[id(batch)] = _Errand(job, candidates, batch)
        self.pool.submit(batch, job.case)

    def _receive(self) -> None:
        batch, position, outcome = self.pool.next_outcome()
        errand = self._errands[id(batch)]
        errand.outcomes[position] = outcome
        is_complete = len(errand.outcomes) == len(batch.programs)
        positions = [position] if not batch.alternate else errand.outcomes if is_complete else []
        measured = [
            (errand.candidates[p], batch.programs[p], errand.outcomes[p]) for p in positions
        ]
        errand.job.record(measured, is_retiming=batch.alternate)
        if is_complete:
            del self._errands[id(batch)]
            seconds = time.monotonic() - errand.started
            self._batch_seconds = min(self._batch_seconds or seconds, seconds)
