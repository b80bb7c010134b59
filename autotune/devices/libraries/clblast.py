"""CLBlast, on the very OpenCL queue that our kernels use."""

import ctypes.util
from collections.abc import Sequence
from ctypes import CDLL, byref, c_float, c_size_t, c_void_p
from functools import cache, partial
from typing import Any

from autotune.devices.device import Buffer, Launcher
from autotune.devices.opencl import OpenCLDevice, cl
from autotune.errors import DeviceError, MachineError
from autotune.plan import Gemm

_ROW_MAJOR, _AS_STORED, _TRANSPOSED = 101, 111, 112


@cache
def load() -> CDLL:
    try:
        return CDLL(ctypes.util.find_library("clblast") or "libclblast.so.1")
    except OSError:
        raise MachineError("there is no CLBlast: install it (libclblast1)") from None


def launcher(device: OpenCLDevice, gemm: Gemm) -> Launcher:
    is_batch, queue = gemm.batch > 1, c_void_p(device.queue.int_ptr)
    function = load().CLBlastSgemmStridedBatched if is_batch else load().CLBlastSgemm

    def matrix(buffer: Buffer, rows: int, columns: int) -> list[Any]:
        """Return the buffer, its offset, its row length and, in a batch, its matrices' stride."""
        sizes = [0, columns, rows * columns] if is_batch else [0, columns]
        return [c_void_p(buffer.int_ptr), *map(c_size_t, sizes)]

    def multiply(a: Buffer, b: Buffer, c: Buffer) -> Any:
        m, n, k, event = gemm.m, gemm.n, gemm.k, c_void_p()
        arguments = [_ROW_MAJOR, _AS_STORED, _TRANSPOSED, *map(c_size_t, (m, n, k)), c_float(1)]
        arguments += [*matrix(a, m, k), *matrix(b, n, k), c_float(0), *matrix(c, m, n)]
        if is_batch:
            arguments.append(c_size_t(gemm.batch))
        if status := function(*arguments, byref(queue), byref(event)):
            raise DeviceError(f"CLBlast failed with status {status}")
        return cl.Event.from_int_ptr(event.value, retain=False)

    is_compiled = False

    def enqueue(buffers: Sequence[Buffer]) -> None:
        nonlocal is_compiled
        call = partial(device.enqueue_foreign, partial(multiply, *buffers))
        if is_compiled:
            call()
        else:
            device.compile_foreign(function.__name__, call)
            is_compiled = True

    return enqueue
