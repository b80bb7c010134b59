"""A core for each of PoCL's threads.

Left to itself, Linux often wakes them on the same core, and a kernel of a millisecond or two then
runs on that core alone.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from autotune import cores
from autotune.devices.environment import defaulted

_THREAD_LIMITS = ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT")


@contextmanager
def pinned() -> Iterator[None]:
    """Start PoCL within this context. It pins thread n to CPU n, which suits only a whole machine.

    It would also start a thread for each core of the machine, whatever this process may use.
    """
    count, settings = cores.usable_cores(), {}
    if not any(name in os.environ for name in _THREAD_LIMITS):
        if count < (os.cpu_count() or 0):
            settings = dict.fromkeys(_THREAD_LIMITS, str(count))
        elif hasattr(os, "sched_getaffinity") and cores.allowed() == set(range(count)):
            settings = {"POCL_AFFINITY": "1"}
    with cores.unbound(), ExitStack() as stack:
        for name, value in settings.items():
            stack.enter_context(defaulted(name, value))
        yield


@contextmanager
def roaming() -> Iterator[None]:
    """Let this process's threads use any of its cores for a while.

    PoCL compiles at the first launch, on a pinned thread. Processes that compile side by side
    would queue for one core while another stood idle.
    """
    pins = {}
    for task in Path("/proc/self/task").glob("*"):
        with suppress(ProcessLookupError):  # the thread has ended
            pins[int(task.name)] = os.sched_getaffinity(int(task.name))
    _pin(dict.fromkeys(pins, set().union(*pins.values())))
    try:
        yield
    finally:
        _pin(pins)


def _pin(cores_by_thread: dict[int, set[int]]) -> None:
    for thread, mask in cores_by_thread.items():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread, mask)
