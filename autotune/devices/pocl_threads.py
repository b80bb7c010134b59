"""A core for each of PoCL's threads.

Left to itself, Linux often wakes them on the same core, and a kernel of a millisecond or two then
runs on that core alone.
"""

import os
from contextlib import AbstractContextManager, nullcontext

from autotune.devices.environment import defaulted

_THREAD_LIMITS = ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT")


def pinned() -> AbstractContextManager[None]:
    """What to start PoCL within. It pins thread n to CPU n, which suits only a whole machine."""
    has_every_cpu = hasattr(os, "sched_getaffinity") and (
        os.sched_getaffinity(0) == set(range(os.cpu_count() or 0))
    )
    if has_every_cpu and not any(name in os.environ for name in _THREAD_LIMITS):
        return defaulted("POCL_AFFINITY", "1")
    return nullcontext()
