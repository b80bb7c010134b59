"""A kernel is timed until its time is precise, or until it is plainly too slow to matter."""

import math
import statistics
from collections.abc import Callable
from time import monotonic

_MAX_CALLS = 200
_RESTORING_SECONDS = 0.1  # A copy to a GPU can take a hundred times as long as the kernel.
# These multiply the best time. The first is wide, since a kernel's first calls are its slowest.
_HOPELESS, _BEHIND = 2.0, 1.3


def timed(median_of: Callable[[int], float], duration: float, best: float) -> float:
    """Return the seconds per call, from about `duration` seconds of calls.

    It stops sooner if `best` is out of reach. `median_of(n)` returns the median time of n calls.
    """

    def calls_in(share: float) -> int:
        return min(math.ceil(share * duration / seconds), int(share * _MAX_CALLS))

    def time(calls: int) -> float:
        return max(median_of(calls), 1e-9)

    seconds = time(1)
    if seconds < duration:  # Cold caches may have slowed so short a call.
        seconds = min(seconds, time(3 if seconds < duration / 10 else 1))
    if seconds < _HOPELESS * best and calls_in(0.25) > 3:
        seconds = time(calls_in(0.25))
        if seconds > _BEHIND * best:
            return seconds
    if seconds < _HOPELESS * best and seconds < 20 * duration:
        seconds = time(max(3, calls_in(0.75)))
    return seconds


def restoring(
    median_of: Callable[[int], float], restore: Callable[[], None]
) -> Callable[[int], float]:
    """Wrap the timer of an in-place kernel so that each call starts from the same values.

    Otherwise they could drift into infinities or denormals, or stay sorted. Restoring is not timed.
    """

    def median(calls: int) -> float:
        times, deadline = list[float](), monotonic() + _RESTORING_SECONDS
        while len(times) < min(calls, 3) or (len(times) < calls and monotonic() < deadline):
            restore()
            times.append(median_of(1))
        return statistics.median(times)

    return median
