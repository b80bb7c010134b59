"""Python's side of kernels/llvm/driver.c, which runs launches on OpenMP's threads."""

import ctypes
import importlib.util
import operator
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ctypes import POINTER, c_int, c_ulong, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from autotune import cores
from autotune.devices import huge_pages
from autotune.devices.llvm import library
from autotune.devices.llvm.turns import Turns
from autotune.errors import DeviceError
from autotune.forking import new_lock
from autotune.tensor import Array

# Saved models hold code that relies on this prefix, the stacks' size and the structures below.
ENTRY_PREFIX = "autotune_entry_"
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


class _Library(NamedTuple):
    image: bytes
    library: ctypes.CDLL
    run: Callable[[Any], None]


_loaded: list[_Library] = []
_loading = new_lock()


class Driver:
    """A driver runs schedules side by side, as long as it has a core for each of their threads."""

    def __init__(self, threads: int) -> None:
        """A schedule gets up to so many threads."""
        self._threads, self._turns = threads, Turns(max(threads, cores.usable_cores()))
        self._spare_stacks: dict[int, list[tuple[int, Array]]] = {}  # by the number of threads
        self._lead: Callable[..., None] = operator.call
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
        threads, native_run = min(threads, self._threads), _library().run
        functions = tuple(library.address(openmp(), name) for name in _OPENMP)
        schedule = _Schedule(launches, buffers, len(launches), threads, None, functions)
        reference, positions = ctypes.byref(schedule), range(given)
        spare = self._spare_stacks.setdefault(threads, [])

        def run(memories: Sequence[Any], _: object = owners) -> None:
            try:
                stacks = spare.pop()
            except IndexError:
                memory = huge_pages.allocate(threads * _STACK_BYTES)
                stacks = memory.ctypes.data, memory
            schedule.stacks = stacks[0]
            for position in positions:
                buffers[position] = memories[position].pointer
            self._lead(native_run, reference)
            spare.append(stacks)

        return partial(self._turns.take, threads, run)

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        """Give a library its turn on all the cores, since it chooses its own threads."""
        self._turns.take(self._turns.cores, self._lead, function, *arguments)

    def _after_fork(self) -> None:
        """On the thread that forked, GNU OpenMP would wait for ever for the parent's threads.

        But each thread has a team of its own, so a new one can start afresh in its place.
        """
        leader = ThreadPoolExecutor(1)

        def lead(function: Callable[..., None], *arguments: Any) -> None:
            if threading.get_native_id() == os.getpid():
                _outlast_interrupts(leader.submit(function, *arguments))
            else:
                function(*arguments)

        self._lead = lead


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
    for name in _openmp_files():
        with suppress(OSError), cores.unbound():
            runtime = ctypes.CDLL(name)
            if all(hasattr(runtime, function) for function in _OPENMP):
                return runtime
    raise DeviceError("llvm needs an OpenMP runtime: install GCC's (apt install libgomp1)")


def _openmp_files() -> Iterator[str | None]:
    yield from (None, "libgomp.so.1")
    if (xgboost := importlib.util.find_spec("xgboost")) and xgboost.origin:
        yield from map(str, Path(xgboost.origin).parents[1].glob("xgboost*.libs/libgomp*"))


def adopt(image: bytes) -> None:
    """Load a driver, unless the process has one: every kernel calls the first that was loaded."""
    with _loading:
        if not _loaded:
            loaded = library.load(image, ctypes.RTLD_GLOBAL)
            loaded.autotune_run.restype = None
            _loaded.append(_Library(image, loaded, loaded.autotune_run))


def image() -> bytes:
    """Return the process's driver, and compile one first if it has none."""
    return _library().image


def _library() -> _Library:
    if not _loaded:
        from autotune.devices.llvm import compiler

        adopt(compiler.driver())
    return _loaded[0]
