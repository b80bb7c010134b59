"""Sharing one budget among tasks."""

import math

from autotune.search.task import Task

_RECENT = 8  # trials


def next_task(tasks: list[Task]) -> Task:
    """The task whose next trial should take the most off the total time."""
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
    if best == math.inf:  # nothing has worked yet, which is worth a few trials more
        return math.inf if taken < _RECENT and not task.in_flight else 0, -taken
    earlier = min(seconds[: max(1, len(seconds) - _RECENT)])
    recent_rate = (1 - best / earlier) / _RECENT
    return (task.network_seconds or task.count * best) * (recent_rate / 2 + base_rate), -taken
