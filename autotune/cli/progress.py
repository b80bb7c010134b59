"""Compiling and tuning show a live bar on a terminal. Elsewhere, tuning prints plain lines."""

import math
import time
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn

from autotune.cli.output import duration, stderr, tell
from autotune.ops.workload import Workload
from autotune.search.task_scheduler import TaskScheduler

_SECONDS_BETWEEN_LINES = 5


class ProgressBar:
    def __init__(self) -> None:
        # It is drawn only when a record arrives: a timer would disturb the timing on a CPU.
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=stderr,
            auto_refresh=False,
            transient=True,
            disable=not stderr.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=None)
        self._has_begun = False
        self._next_line = 0.0

    def __enter__(self) -> Self:
        if stderr.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if stderr.is_terminal:
            self._bar.stop()

    def compiled(self, done: int, total: int) -> None:
        label = f"compiling kernels, {done}/{total}"
        self._bar.update(self._task, description=label, completed=done, total=total, refresh=True)

    def __call__(self, tuning: TaskScheduler) -> None:
        if not self._has_begun:
            self._has_begun = True
            resuming = f", resuming after {tuning.trials} trials" if tuning.trials else ""
            tell(f"Tuning on {tuning.pool.info.id} ({tuning.pool.info.name}){resuming}")
        elif stderr.is_terminal:
            total = tuning.planned_trials or tuning.settings.time or 1
            done = tuning.trials if tuning.budget else total - tuning.seconds_left
            self._bar.update(
                self._task, description=_status(tuning), completed=done, total=total, refresh=True
            )
        elif time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            tell(_status(tuning))


def speed(workload: Workload, seconds: float) -> str:
    """Format a speed in GFLOP/s if arithmetic bounds the workload, or in GB/s if memory does."""
    if workload.op == "function" and not workload.flops:  # Its traffic is unknown too.
        return f"{1 / seconds:,.1f} calls/s"
    is_product = workload.inputs.keys() & {"weight", "query", "other"} and workload.op != "custom"
    if is_product or (workload.op in ("function", "custom") and workload.flops):
        return f"{workload.flops / seconds / 1e9:.1f} GFLOP/s"
    return f"{workload.bytes / seconds / 1e9:.1f} GB/s"


def _status(tuning: TaskScheduler) -> str:
    tasks = list(tuning.tasks.values())
    bests = [(task, best.seconds) for task in tasks if (best := task.best)]
    planned = tuning.planned_trials
    parts = [f"{tuning.trials}/{planned} trials" if planned else f"{tuning.trials} trials"]
    if len(tasks) > len(bests) and len(tasks) > 1:
        parts.append(f"{len(bests)} of {len(tasks)} workloads timed so far")
    elif len(tasks) > 1:
        total = sum(task.count * seconds for task, seconds in bests)
        parts.append(f"best total {duration(total)} for {len(tasks)} workloads")
    elif bests:
        parts.append(f"best {speed(tasks[0].workload, bests[0][1])}")
    parts.append(f"{sum(bool(record.error) for task in tasks for record in task.trials)} failed")
    if math.isfinite(left := tuning.seconds_left):
        parts.append(f"{left // 60:.0f}:{int(left % 60):02} left")
    return ", ".join(parts)
