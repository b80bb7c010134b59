"""CUDA and HIP share this code for memory, modules, launches and events, under CUDA's names."""

import ctypes
import math
import statistics
import threading
import time
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from autotune.devices.device import Buffer, Command, Device, Launcher, has_symbolic_grids
from autotune.devices.image import Image
from autotune.devices.info import DeviceInfo
from autotune.devices.warm_up import WarmUp
from autotune.errors import DeviceError, InvalidConfig, TooManyThreads
from autotune.plan import Launch
from autotune.tensor import Array

MAX_THREADS, STATIC_SHARED_BYTES = 0, 1  # a function's attributes, numbered alike in both
_DEFAULT_STREAM = 0
# A launch blocks once about a thousand are queued, which would put the host back in the figure.
_CALLS_PER_BATCH = 32
_USUAL_HOST_SECONDS = 60e-6  # to queue one call
_HOLD_ATTEMPTS = 3
_PROBE_SECONDS = 300e-6  # long enough for events to tell the clock's rate to 1%
_FASTEST_CLOCK_HZ = 3e9
# It adds up steps, since on AMD's RDNA 3 the counter soon wraps around.
_HOLD = """extern "C" __global__ void hold(long long cycles) {
    for (long long last = clock64(), now; cycles > 0; last = now) {
        now = clock64();
        cycles -= now > last ? now - last : 1;
    }
}"""


@dataclass(frozen=True)
class Memory:
    pointer: int
    owner: object = field(default=None, compare=False)  # kept alive while the pointer is in use


@dataclass(frozen=True, eq=False)
class Module:
    handle: Any
    image: Image

    @property
    def symbols(self) -> Mapping[str, str]:
        """Return the symbols of its kernels, by their names in the source."""
        symbols: Mapping[str, str] = self.image.facts["symbols"]
        return symbols


class _PerThread(threading.local):
    stream = _DEFAULT_STREAM


class ModuleDevice(Device):
    def __init__(self, info: DeviceInfo) -> None:
        self.info, self._ordinal = info, int(info.id.partition(":")[2])
        self._thread, self._last_stream = _PerThread(), _DEFAULT_STREAM
        self._warm_up = WarmUp(self._time_hold)
        self._captured: set[object] = set()  # for good, as nothing tells when a graph is gone

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Make this device the thread's current one, as every call needs."""

    @abstractmethod
    def call(self, function: str, *arguments: Any) -> Any:
        """Call the driver as NVIDIA's bindings do, but raise a failure as `DeviceError`."""

    @abstractmethod
    def _attribute(self, function: Any, number: int) -> int: ...

    @abstractmethod
    def _is_pending(self, event: Any) -> bool: ...

    def _allow_dynamic_shared(self, function: Any, nbytes: int) -> None:
        """Let a function's launches ask for so much."""

    @contextmanager
    def on_stream(self, handle: int) -> Iterator[None]:
        """Queue this thread's launches on a stream, such as `torch.cuda.Stream.cuda_stream`."""
        outer, self._thread.stream = self._thread.stream, handle
        try:
            yield
        finally:
            self._thread.stream = outer

    def stream(self) -> int:
        """Return the stream to queue on. Launches share scratch, so another's finish first."""
        stream = self._thread.stream
        if stream != self._last_stream:
            if not self._is_capturing():  # waiting would end the capture
                self.call("cuCtxSynchronize")
            self._last_stream = stream
        return stream

    def keep_if_captured(self, owner: object) -> None:
        if self._is_capturing():
            self._captured.add(owner)

    def _is_capturing(self) -> bool:
        if self._thread.stream == _DEFAULT_STREAM:  # which cannot be captured
            return False
        with self.current():
            return bool(self.call("cuStreamIsCapturing", self._thread.stream))

    def synchronize(self) -> None:
        with self.current():
            self.call("cuCtxSynchronize")
        self.run_pending_checks()

    def allocate(self, nbytes: int) -> Buffer:
        with self.current():
            memory = Memory(int(self.call("cuMemAlloc", max(nbytes, 1))))
        self._release_with(memory, "cuMemFree", memory.pointer)
        return memory

    def _release_with(self, owner: object, function: str, handle: Any) -> None:
        def release() -> None:  # on whichever thread drops the owner, and maybe in a dead context
            with suppress(DeviceError), self.current():
                self.call("cuCtxSynchronize")  # a queued launch may still need it
                self.call(function, handle)

        weakref.finalize(owner, release).atexit = False

    def scalar(self, value: np.generic) -> Buffer:
        """The driver copies as many of a parameter's low bytes as the kernel declares."""
        return Memory(int.from_bytes(value.tobytes(), "little"))

    def slice(self, buffer: Buffer, offset: int, nbytes: int) -> Buffer:
        return Memory(buffer.pointer + offset, buffer)

    def write(self, buffer: Buffer, array: Array) -> None:
        host = array.ctypes.data
        self._copy(lambda: self.call("cuMemcpyHtoD", buffer.pointer, host, array.nbytes))

    def read(self, buffer: Buffer, array: Array) -> None:
        host = array.ctypes.data
        self._copy(lambda: self.call("cuMemcpyDtoH", host, buffer.pointer, array.nbytes))

    def _copy(self, copy: Callable[[], Any]) -> Any:
        """A copy waits for the default stream alone, and may return before its data arrives."""
        with self.current():
            self.call("cuCtxSynchronize")
            result = copy()
            self.call("cuCtxSynchronize")
        return result

    def image(self, module: Module) -> Image:
        return module.image

    def load(self, image: Image) -> Any:
        with self.current():
            module = Module(self.call("cuModuleLoadData", image.files["kernels"]), image)
        self._release_with(module, "cuModuleUnload", module.handle)
        return module

    def _function(self, module: Module, kernel: str) -> Any:
        return self.call("cuModuleGetFunction", module.handle, module.symbols[kernel].encode())

    def sequence(self, commands: Sequence[Command]) -> Launcher:
        launches = [(self._prepared(each.module, each.launch), each) for each in commands]
        is_resized = has_symbolic_grids(commands)

        def enqueue(given: Sequence[Buffer]) -> None:
            with self.current():
                for head, command in launches:
                    if is_resized:
                        head = head[0], *map(given[-1], command.launch.grid), *head[4:]
                        if not all(head[1:4]):
                            continue
                    parameters = kernel_parameters(command.resolved(given))
                    self.call("cuLaunchKernel", *head, self.stream(), parameters, 0)

        return enqueue

    def _prepared(self, module: Any, launch: Launch) -> tuple[Any, ...]:
        """Return the arguments that every such launch starts with: its function and its sizes."""
        with self.current():
            function = self._function(module, launch.kernel)
            self._require_room(function, launch)
        return function, *launch.grid, *launch.block, launch.dynamic_shared_bytes

    def _require_room(self, function: Any, launch: Launch) -> None:
        if launch.threads > (threads := self._attribute(function, MAX_THREADS)):
            raise TooManyThreads(threads)  # as its registers may make it
        if launch.dynamic_shared_bytes:
            static = self._attribute(function, STATIC_SHARED_BYTES)
            needed = static + launch.dynamic_shared_bytes
            if needed > (most := self.info.target.max_total_shared_bytes):
                message = f"it needs {needed} bytes of shared memory; the limit is {most}"
                raise InvalidConfig(message, excess=needed / most)
            self._allow_dynamic_shared(function, most - static)

    def time(self, enqueue: Callable[[], object], calls: int) -> float:
        batches = math.ceil(calls / _CALLS_PER_BATCH)
        with self.current(), self._event() as start, self._event() as stop:
            batch = partial(self._time_batch, enqueue, calls // batches, start, stop)
            return statistics.median(self._warm_up.timed(batch) for _ in range(batches))

    def _time_batch(
        self, enqueue: Callable[[], object], calls: int, start: Any, stop: Any
    ) -> float:
        """Keep the GPU busy while the calls are queued, so that they then run back to back."""
        stream, hold_seconds = self.stream(), (calls + 2) * _USUAL_HOST_SECONDS
        for _ in range(_HOLD_ATTEMPTS):
            began = time.perf_counter()
            self._queue_hold(hold_seconds)
            self.call("cuEventRecord", start, stream)
            for _ in range(calls):
                enqueue()
            self.call("cuEventRecord", stop, stream)
            still_held = self._is_pending(start)
            # Bounded, since an `enqueue` that waits for the device outlasts every hold.
            hold_seconds = min(2 * (time.perf_counter() - began), 0.1)
            self.call("cuEventSynchronize", stop)
            if still_held:
                break
        return float(self.call("cuEventElapsedTime", start, stop)) / 1000 / calls

    def _time_hold(self) -> float:
        with self._event() as start, self._event() as stop:
            return self._time_batch(partial(self._queue_hold, _PROBE_SECONDS), 1, start, stop)

    def _queue_hold(self, seconds: float) -> None:
        """The GPU counts cycles for at least so long."""
        hold = self._function(self._hold, "hold")
        cycles = ((int(seconds * _FASTEST_CLOCK_HZ),), (ctypes.c_longlong,))
        self.call("cuLaunchKernel", hold, *(1, 1, 1), *(1, 1, 1), 0, self.stream(), cycles, 0)

    @cached_property
    def _hold(self) -> Any:
        return self.compile(_HOLD, [Launch("hold", ("cycles",), (1, 1, 1))], self.info.target)

    @contextmanager
    def _event(self) -> Iterator[Any]:
        event = self.call("cuEventCreate", 0)
        try:
            yield event
        finally:
            with suppress(DeviceError):  # in a dead context the first error says more
                self.call("cuEventDestroy", event)


def kernel_parameters(buffers: Sequence[Buffer]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Return a launch's values, and their C types."""
    return tuple(buffer.pointer for buffer in buffers), (ctypes.c_void_p,) * len(buffers)
