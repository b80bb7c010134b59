"""CLBlast's float32 products, on the very OpenCL queue that our kernels use."""

import ctypes
import ctypes.util
import time
from ctypes import c_float, c_size_t, c_void_p
from typing import Any

from autotune.bench.timing import Contender
from autotune.devices import Device
from autotune.errors import DeviceError
from autotune.ops.products import Product
from autotune.ops.workload import Workload
from autotune.tensor import Array

_FILE = ctypes.util.find_library("clblast")
if _FILE is None:
    raise ImportError("CLBlast is not installed")
_LIBRARY = ctypes.CDLL(_FILE)
_ROW_MAJOR, _AS_STORED, _TRANSPOSED = 101, 111, 112


def contenders(workload: Workload, arrays: list[Array], device: Device) -> dict[str, Contender]:
    is_plain = workload == workload.bare() and workload.output.dtype == "float32"
    if not isinstance(workload, Product) or not is_plain:
        return {}
    batch, rows, columns, depth = workload.sizes
    data, weight = map(device.to_device, arrays)
    out = device.empty(workload.output).fill(0)  # it scales what is there by 0, and NaN stays

    def matrix(array: Any) -> list[Any]:
        """Its buffer, offset and row length; in a batch, also the step to the next matrix."""
        sizes = [0, array.shape[-1], *([array.size // batch] if batch > 1 else [])]
        return [c_void_p(array.base_data.int_ptr), *map(c_size_t, sizes)]

    gemm = _LIBRARY.CLBlastSgemmStridedBatched if batch > 1 else _LIBRARY.CLBlastSgemm
    arguments = [_ROW_MAJOR, _AS_STORED, _TRANSPOSED, *map(c_size_t, (rows, columns, depth))]
    arguments += [c_float(1), *matrix(data), *matrix(weight), c_float(0), *matrix(out)]
    arguments += [c_size_t(batch)] if batch > 1 else []
    arguments += [ctypes.byref(c_void_p(out.queue.int_ptr)), None]

    def enqueue(kept_alive: object = (data, weight)) -> None:
        if status := gemm(*arguments):
            raise DeviceError(f"CLBlast failed with status {status}")

    def result() -> Array:
        enqueue()
        array: Array = out.get()
        return array

    def seconds(calls: int) -> float:
        # It reports only its last launch's event, so this is the wall time of a full queue.
        start = time.perf_counter()
        for _ in range(calls):
            enqueue()
        device.synchronize()
        return (time.perf_counter() - start) / calls

    return {"CLBlast": Contender(str(_FILE), result, seconds)}
