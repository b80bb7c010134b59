"""The task scheduler keeps a pool's devices busy with tasks until the budget is spent."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from autotune.measure.batch import Batch, Outcome, Pool
from autotune.ops.workload import Workload
from autotune.search.budget import next_task
from autotune.search.search_space import Candidate
from autotune.search.settings import Settings
from autotune.search.task import Task
from autotune.search.tuner import BATCH

DEFAULT_TRIALS, DEFAULT_TRIALS_EACH = 128, 32


@dataclass
class _PendingBatch:
    task: Task
    candidates: list[Candidate]
    batch: Batch
    started: float = field(default_factory=time.monotonic)
    outcomes: dict[int, Outcome] = field(default_factory=dict)


class TaskScheduler:
    def __init__(self, workloads: list[Workload], pool: Pool, settings: Settings) -> None:
        self._started = time.monotonic()
        self.pool, self.settings = pool, settings
        counts = Counter(workload.key for workload in workloads)
        self.tasks = {
            key: Task(workload, counts[key], pool.target, pool.info, settings)
            for key, workload in {workload.key: workload for workload in workloads}.items()
        }
        self.budget = settings.trials
        if settings.trials is None and settings.time is None:
            self.budget = max(DEFAULT_TRIALS, DEFAULT_TRIALS_EACH * len(self.tasks))
        self._resumed = self.trials
        self._pending: dict[int, _PendingBatch] = {}
        self._batch_seconds = 0.0  # This is the shortest, since the first also starts the workers.
        self._trial_seconds = 0.0  # This is the mean as of the last whole batch.
        self._reload_at = self.trials + 2 * BATCH

    @property
    def trials(self) -> int:
        return sum(len(task.trials) for task in self.tasks.values())

    @property
    def new_trials(self) -> int:
        return self.trials - self._resumed

    @property
    def planned_trials(self) -> int | None:
        """Return the budget in trials, or fewer if the tasks cannot use it up."""
        most = sum(task.most_trials for task in self.tasks.values())
        return self.budget and max(self.trials, min(self.budget, most))

    @property
    def seconds_left(self) -> float:
        """Estimate the time that is left. It is infinite until there is something to go by."""
        elapsed = time.monotonic() - self._started
        left = (self.settings.time or math.inf) - elapsed
        if (planned := self.planned_trials) and self._trial_seconds:
            left = min(left, (planned - self.trials) * self._trial_seconds)
        return max(left, 0)

    def tune(self, on_record: Callable[["TaskScheduler"], None]) -> None:
        self._keep_busy(self._submit_trials, on_record)
        while sum(task.wait_for_others() for task in self.tasks.values()):
            self._keep_busy(self._submit_trials, on_record)
        waiting = list(self.tasks.values())

        def submit_shortlists() -> bool:
            while waiting:
                task = waiting.pop(0)
                if shortlist := task.shortlist():
                    self._submit(task, shortlist, alternate=True)
                    return True
            return False

        self._keep_busy(submit_shortlists, on_record)

    def _keep_busy(
        self, submit: Callable[[], bool], on_record: Callable[["TaskScheduler"], None]
    ) -> None:
        while True:
            while self.pool.has_idle_device() and submit():
                pass
            if not self._pending:
                return
            self._receive()
            on_record(self)

    def _submit_trials(self) -> bool:
        tasks = list(self.tasks.values())
        for task in tasks:
            task.catch_up()
        taken = self.trials + sum(len(task.in_flight) for task in tasks)
        remaining = None if self.budget is None else self.budget - taken
        if (remaining is not None and remaining <= 0) or self._is_out_of_time():
            return False
        if len(tasks) > 1 and self.trials >= self._reload_at:
            self._reload_at = 2 * self.trials
            for task in tasks:
                task.reload_history()
        while active := [task for task in tasks if task.wants_trials]:
            task = next_task(active)
            # A batch is compiled before its first result, so the first is sent in two halves.
            is_starting = len(tasks) == 1 and taken - self._resumed < BATCH
            count, share = BATCH // 2 if is_starting else BATCH, None
            if remaining is not None:
                # Leave a trial for each workload that has had none.
                untried = sum(not (each.records or each.in_flight) for each in active)
                count = max(1, min(count, remaining // max(untried, 1)))
                share = max(count, remaining // len(active))
            if candidates := task.propose(count, share):
                self._submit(task, candidates, alternate=False)
                return True
        return False

    def _is_out_of_time(self) -> bool:
        if self.settings.time is None or not (self.new_trials or self._pending):
            return False
        # There must be time for one more batch, and to re-measure each workload that had trials.
        alone = [task for task in self.tasks.values() if task.network_seconds is None]
        batches = 1 + sum(len(task.records) > task.resumed for task in alone)
        return time.monotonic() - self._started + batches * self._batch_seconds > self.settings.time

    def _submit(self, task: Task, candidates: list[Candidate], alternate: bool) -> None:
        programs = [task.program(candidate) for candidate in candidates]
        best = task.best.seconds if task.best else math.inf
        batch = Batch(self.pool.target, programs, self.settings.timeout, best, alternate)
        self._pending[id(batch)] = _PendingBatch(task, candidates, batch)
        self.pool.submit(batch, task.case)

    def _receive(self) -> None:
        batch, position, outcome = self.pool.next_outcome()
        pending = self._pending[id(batch)]
        pending.outcomes[position] = outcome
        is_complete = len(pending.outcomes) == len(batch.programs)
        positions = [position] if not batch.alternate else pending.outcomes if is_complete else []
        measured = [
            (pending.candidates[p], batch.programs[p], pending.outcomes[p]) for p in positions
        ]
        pending.task.record(measured, is_retiming=batch.alternate)
        if is_complete:
            del self._pending[id(batch)]
            seconds = time.monotonic() - pending.started
            self._batch_seconds = min(self._batch_seconds or seconds, seconds)
            # A batch is compiled before its first result, so a part of one overstates the cost.
            self._trial_seconds = (time.monotonic() - self._started) / max(self.new_trials, 1)
