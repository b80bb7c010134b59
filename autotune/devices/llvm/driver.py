"""Python's side of kernels/llvm/driver.c, which runs launches on OpenMP's threads."""

import ctypes
import importlib.util
import operator
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ctypes import POINTER, c_int, c_ulong, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any

from autotune import cores
from autotune.devices import huge_pages
from autotune.devices.llvm import clang, library, unit
from autotune.errors import DeviceError

_STACK_BYTES = 16 << 20  # as in driver.h
_OPENMP = ("GOMP_parallel", "omp_get_max_threads", "omp_get_num_threads", "omp_get_thread_num")
_FORKED_WITHOUT_EXEC = 0x40  # among the flags of /proc/self/stat


class NativeLaunch(ctypes.Structure):
    _fields_ = (("entry", c_void_p), ("arguments", POINTER(c_int)), ("grid", c_ulong * 3))


class _Schedule(ctypes.Structure):
    _fields_ = (
        ("launches", POINTER(NativeLaunch)),
        ("buffers", POINTER(c_void_p)),
        ("launch_count", c_int),
        ("threads", c_int),
        ("stacks", c_void_p),
        ("openmp", c_void_p * len(_OPENMP)),
    )


class Driver:
    """A driver runs one schedule at a time, each on up to `threads` threads."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._stacks = huge_pages.allocate(threads * _STACK_BYTES)
        self._native_run = _library().autotune_run
        self._native_run.restype = None
        self._run: Callable[[Any], None] = self._native_run
        self._lead: Callable[..., None] = operator.call
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=self._after_fork)
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if flags & _FORKED_WITHOUT_EXEC:
            self._after_fork()

    def prepare(
        self,
        launches: "ctypes.Array[NativeLaunch]",
        pointers: Sequence[int],
        given: int,
        threads: int,
        owners: object,
    ) -> Callable[[Sequence[Any]], None]:
        """Return a function that runs the launches, and keeps `owners` alive.

        Their arguments count through `given` buffers, and then through `pointers`.
        """
        buffers = (c_void_p * (given + len(pointers)))(*[None] * given, *pointers)
        schedule = _Schedule(
            launches,
            buffers,
            len(launches),
            min(threads, self._threads),
            self._stacks.ctypes.data,
            tuple(library.address(openmp(), name) for name in _OPENMP),
        )
        reference, positions = ctypes.byref(schedule), range(given)

        def run(memories: Sequence[Any], _: object = owners) -> None:
            with self._lock:
                for position in positions:
                    buffers[position] = memories[position].pointer
                self._run(reference)

        return run

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        """Give a library its turn on the threads."""
        with self._lock:
            self._lead(function, *arguments)

    def _after_fork(self) -> None:
        """GNU OpenMP would wait for ever for the threads that the parent had. But each thread has
        a team of its own, so a new one can start afresh."""
        self._lock, leader = threading.Lock(), ThreadPoolExecutor(1)
        self._lead = lambda *call: _outlast_interrupts(leader.submit(*call))
        self._run = partial(self._lead, self._native_run)


def _outlast_interrupts(future: Any) -> None:
    try:
        future.result()
    finally:
        future.result()  # the buffers must not be freed under the kernels


@cache
def openmp() -> ctypes.CDLL:
    """Return the runtime that the process has, so that PyTorch and we share one team of threads.

    If it has none, take the system's, or else the one in xgboost's wheel.
    """
    xgboost = importlib.util.find_spec("xgboost")
    site = Path(xgboost.origin).parents[1] if xgboost and xgboost.origin else Path(os.devnull)
    for name in None, "libgomp.so.1", *map(str, site.glob("xgboost*.libs/libgomp*")):
        with suppress(OSError), cores.unbound():
            runtime = ctypes.CDLL(name)
            if all(hasattr(runtime, function) for function in _OPENMP):
                return runtime
    raise DeviceError("llvm needs an OpenMP runtime: install GCC's (apt install libgomp1)")


@cache
def _library() -> ctypes.CDLL:
    options = ["-x", "c", "-O2", "-fno-stack-protector", unit.INLINE_ATOMICS, f"-I{unit.FILES}"]
    image = clang.find().library(
        f"driver {unit.digest()}", (unit.FILES / "driver.c").read_text, options
    )
    return library.load(image, ctypes.RTLD_GLOBAL)  # the kernels call it
