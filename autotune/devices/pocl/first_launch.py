"""Telling PoCL's compile from a kernel's run.

PoCL makes machine code at a kernel's first launch, so a limit on the run would fall on the
compiler. A launch's event tells them apart: it is marked as running once the code is made.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

from autotune.errors import BuildTimeout, RunTimeout

T = TypeVar("T")

_POLL_SECONDS = 0.02
_COMPLETE, _RUNNING = 0, 1  # OpenCL's statuses; an error is less, and a waiting command more


def within(device: Any, work: Callable[[], T], build_seconds: float, run_seconds: float) -> T:
    """Do `work`, with a limit each for compiling and for the rest.

    Nothing can stop the work, so after a timeout the process must be ended.
    """
    events: list[Any] = []
    device._events = events
    thread = ThreadPoolExecutor(1)
    try:
        future, building, running = thread.submit(work), 0.0, 0.0
        last = time.monotonic()
        while not wait([future], _POLL_SECONDS).done:
            now = time.monotonic()
            if _is_compiling(events):
                building += now - last
            else:
                running += now - last
            last = now
            if building > build_seconds:
                raise BuildTimeout(f"it was stopped after {build_seconds:.3g} s")
            if running > run_seconds:
                raise RunTimeout(f"it was stopped after {run_seconds:.3g} s")
        return future.result()
    finally:
        device._events = None
        thread.shutdown(wait=False)


def _is_compiling(events: list[Any]) -> bool:
    """The queue runs in order, so the first launch that has not ended is the one in hand."""
    statuses = (event.command_execution_status for event in list(events))
    return bool(next((each for each in statuses if each > _COMPLETE), _RUNNING) > _RUNNING)
