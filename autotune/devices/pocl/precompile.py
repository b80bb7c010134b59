"""Compiling for PoCL on every core.

PoCL compiles under one lock, and makes machine code only at a kernel's first launch. So child
processes each build a program, launch it on zeros, and leave the result in the cache.
"""

import queue
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np

from autotune import devices
from autotune.cores import usable_cores
from autotune.devices.device import Programs
from autotune.devices.info import DeviceInfo
from autotune.devices.pocl import cache
from autotune.plan import Launch
from autotune.process import Subprocess

_MOST_PROCESSES = 8
_PROGRAMS_EACH = 3  # fewer do not pay for starting a process
_TIMEOUT_SECONDS = 300


@contextmanager
def in_children(info: DeviceInfo, programs: Programs) -> Iterator[Callable[[str], object]]:
    """Yield a function that waits for one source. Whatever fails here is left to the caller."""
    count = min(usable_cores(), _MOST_PROCESSES, len(programs) // _PROGRAMS_EACH)
    if count < 2 or not cache.is_in_use():
        yield lambda source: None
        return
    idle: queue.SimpleQueue[Subprocess] = queue.SimpleQueue()

    def build(source: str) -> None:
        child = idle.get()
        try:
            child.call(_build, info, source, programs[source], timeout=_TIMEOUT_SECONDS)
        finally:
            idle.put(child)

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="autotune-"))
        threads = stack.enter_context(ThreadPoolExecutor(count))
        for _ in range(count):
            idle.put(child := Subprocess({"POCL_AFFINITY": "0", "TMPDIR": folder}, quiet=True))
            stack.callback(child.kill)
        futures = {source: threads.submit(build, source) for source in programs}
        yield lambda source: source in futures and futures[source].exception()


def _build(info: DeviceInfo, source: str, launches: Sequence[Launch]) -> None:
    device = devices.open_device(info)
    module = device.compile(source, launches, info.target)
    for launch in dict.fromkeys(launches):
        # As large as any buffer can be, but only the pages that the kernel touches ever exist.
        zeros = [np.zeros(info.max_buffer_bytes, np.uint8) for _ in launch.arguments]
        buffers = [device.mirror(each, copy=False) for each in zeros]
        device.launcher(module, launch)(buffers)
        device.synchronize()
    cache.save()
