"""This module takes one sample of a contender. `measure.turns` decides the order of samples."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from autotune.devices.device import wall_time

# These are stored with each run. Any change to how times are taken needs a new number, so that the
# history starts a new series and does not report a step.
CPU_METHOD = "synchronised wall time, 1"
GPU_METHOD = "device events, 1"

ROUNDS = 7
_MOST_CALLS = 200  # This many calls fit in a GPU's queue.
_IDLE_WINDOW_SECONDS = 0.012  # This spans a scheduler tick, when threads' CPU time is booked.
_IDLE_TIMEOUT_SECONDS = 0.5  # Threads that are told to spin for ever never sleep.


class Sampling(NamedTuple):
    """A contender first warms up, and is then timed, for about this many seconds."""

    warm_up_seconds: float
    seconds: float


KERNEL_SAMPLING = Sampling(0.015, 0.025)
NETWORK_SAMPLING = Sampling(0.15, 0.25)  # Weights take several calls to settle in the caches.


class Contender(NamedTuple):
    """A contender is one implementation of one workload, with its inputs in place."""

    version: str
    result: Callable[[], Any]  # This runs it once, and returns its output in NumPy.
    time: Callable[[int], float]  # This makes that many calls, and returns the seconds per call.


def on_host(version: str, call: Callable[[], object], result: Callable[[], Any]) -> Contender:
    """Make a contender whose `call` returns when the work is done."""
    return Contender(version, result, partial(wall_time, call))


def sample(timer: Callable[[int], float], sampling: Sampling | None = KERNEL_SAMPLING) -> float:
    """Return the seconds per call, once other threads are idle and the contender is warm.

    With no `sampling`, one call is a whole sample, and nothing is warmed up.
    """
    wait_until_idle()
    if sampling is None:
        return timer(1)
    warm = time.perf_counter() + sampling.warm_up_seconds
    estimate = timer(1)
    while time.perf_counter() < warm:
        estimate = min(estimate, timer(1))
    calls = round(sampling.seconds / max(estimate, sampling.seconds / _MOST_CALLS))
    return max(timer(max(calls, 3 if estimate < 4 * sampling.seconds else 1)), 1e-9)


def wait_until_idle() -> None:
    """Wait for thread pools to stop spinning, since they would slow whoever is timed next."""
    deadline = time.perf_counter() + _IDLE_TIMEOUT_SECONDS
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(_IDLE_WINDOW_SECONDS)
        if time.process_time() - used < _IDLE_WINDOW_SECONDS / 20:
            return
