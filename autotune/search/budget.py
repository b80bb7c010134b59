"""Several tasks share one budget of trials."""

import math

from autotune.search.task import Task

_RECENT = 8  # A task's recent rate of gain is taken over this many trials.


def next_task(tasks: list[Task]) -> Task:
    """Return the task whose next trial is expected to save the most time in total."""
    return max(tasks, key=_expected_gain)


def _expected_gain(task: Task) -> tuple[float, float]:
    seconds = [record.seconds for record in task.trials]
    taken = len(seconds) + len(task.in_flight)
    # Even a search that has stalled may gain yet, though less the longer it has run.
    base_rate = 0.25 / (taken + _RECENT)
    if not taken:
        gain = math.inf if task.network_seconds is None else task.network_seconds * base_rate
        return gain, task.count * task.workload.flops
    best = min(seconds, default=math.inf)
    if best == math.inf:  # A task that has only failed gets a few more trials.
        return math.inf if taken < _RECENT and not task.in_flight else 0, -taken
    earlier = min(seconds[: max(1, len(seconds) - _RECENT)])
    recent_rate = (1 - best / earlier) / _RECENT
    return (task.network_seconds or task.count * best) * (recent_rate / 2 + base_rate), -taken
