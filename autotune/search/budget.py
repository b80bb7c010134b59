"""Sharing one budget among workloads."""

import math

from autotune.search.job import Job

_RECENT = 8  # trials


def most_promising(jobs: list[Job]) -> Job:
    """The job whose next trial should take the most off the total time."""
    return max(jobs, key=_expected_gain)


def _expected_gain(job: Job) -> tuple[float, float]:
    seconds = [record.seconds for record in job.trials]
    taken = len(seconds) + len(job.in_flight)
    if not taken:
        return math.inf, job.count * job.workload.flops
    best = min(seconds, default=math.inf)
    if best == math.inf:  # nothing has worked yet, which is worth a few trials more
        return math.inf if taken < _RECENT and not job.in_flight else 0, -taken
    earlier = min(seconds[: max(1, len(seconds) - _RECENT)])
    recent_rate = (1 - best / earlier) / _RECENT
    # Even a search that has stalled may gain yet, though less the longer it has run.
    usual_rate = 0.25 / (taken + _RECENT)
    return job.count * best * (recent_rate / 2 + usual_rate), -taken
