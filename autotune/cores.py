"""This module finds the cores that the process may use, and how many it can keep busy."""

import ctypes
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_RUNTIME = re.compile(r"/.*/lib(?:gomp|omp|iomp5)\b[^/\n]*$", re.MULTILINE)
_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Count the allowed cores, but no more than a container's CPU quota can keep busy."""
    return min([len(allowed()), *_quotas()])


def allowed() -> set[int]:
    """Return the affinity mask, as it was before OpenMP bound this thread to one place."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    with unbound():  # Linux drops the places that the machine or the container lacks.
        return os.sched_getaffinity(0)


@contextmanager
def unbound() -> Iterator[None]:
    """Give a bound thread every allowed core, since what it starts or loads inherits its mask."""
    places = _openmp_places()
    if not places:
        yield
        return
    mask = os.sched_getaffinity(0)
    os.sched_setaffinity(0, mask | places)
    try:
        yield
    finally:
        os.sched_setaffinity(0, mask)


def _openmp_places() -> set[int]:
    """Return the cores in each loaded OpenMP runtime's places, which came from the first mask."""
    cores: set[int] = set()
    if not any(map(os.environ.get, _BINDING_VARIABLES)):
        return cores
    # threadpoolctl's search takes the loader's lock, and can deadlock with a thread that compiles.
    for path in set(_RUNTIME.findall(_read(Path("/proc/self/maps")))):
        with suppress(OSError, AttributeError):  # The file has gone, or is some other library.
            runtime = ctypes.CDLL(path, os.RTLD_NOLOAD)
            for place in range(runtime.omp_get_num_places()):
                numbers = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
                runtime.omp_get_place_proc_ids(place, numbers)
                cores.update(numbers)
    return cores


def _quotas() -> Iterator[int]:
    """Yield, in cores, the quota of this process's cgroup and of each one above it.

    A container may see its own cgroup as the root while its path is still the host's. Going up to
    the root finds that too. export/files/device_llvm.h.j2 does the same in C.
    """
    for line in _read(_MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2
            root, files = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in group, *group.parents:
            words = " ".join(_read(root / folder / file) for file in files).split()
            if len(words) == 2 and words[0].isdigit():  # "max" and -1 mean that there is no quota.
                yield math.ceil(int(words[0]) / int(words[1]))


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
