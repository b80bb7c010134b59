"""This module keeps PyTorch's OpenMP threads off the cores while the OpenCL CPU device needs them.

After an operator they spin for milliseconds, and the setting for that is read only at start-up.
But GNU OpenMP hardly spins while it has more threads than there are cores (see GOMP_SPINCOUNT in
its manual), so a spare team is kept asleep for as long as kernels are being called. Ending the
threads instead, with omp_pause_resource_all, costs milliseconds each time that they start again.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

from autotune import cores

_LINGER_SECONDS = 0.1  # This long after the last kernel, PyTorch's threads spin as before.

_has_spare_team = threading.Lock()
_needed_until = 0.0


@contextmanager
def no_spinning() -> Iterator[None]:
    """Stop the spinning for the body and a little longer, to cover the gaps between kernels."""
    global _needed_until
    _needed_until = time.monotonic() + _LINGER_SECONDS
    if (start_team := _team_starter()) and _has_spare_team.acquire(blocking=False):
        size = max(len(cores.allowed()) - torch.get_num_threads(), 0) + 2
        threading.Thread(target=_hold, args=(start_team, size), name=__name__, daemon=True).start()
    yield
    _needed_until = time.monotonic() + _LINGER_SECONDS


def _hold(start_team: Callable[[int], object], size: int) -> None:
    """A team lasts as long as the thread that started it."""
    try:
        start_team(size)
        while (remaining := _needed_until - time.monotonic()) > 0:
            time.sleep(remaining)
    finally:
        _has_spare_team.release()


@cache
def _team_starter() -> Callable[[int], object] | None:
    if hasattr(os, "sched_getaffinity"):
        with suppress(OSError, AttributeError):  # PyTorch may be built without GNU OpenMP.
            library: Any = ctypes.CDLL(torch._C.__file__)
            parallel, do_nothing = library.GOMP_parallel, library.free  # free(NULL)
            return lambda size: parallel(do_nothing, None, size, 0)
    return None
