"""CLBlast runs float32 GEMMs on the same OpenCL queue as our kernels."""

import time
from functools import partial

from autotune.bench.timing import Contender
from autotune.devices.libraries import clblast
from autotune.devices.opencl import OpenCLDevice
from autotune.errors import MachineError
from autotune.ops.products import Product
from autotune.ops.workload import Workload
from autotune.plan import Gemm
from autotune.tensor import Array

try:
    _FILE = clblast.load()._name
except MachineError as error:
    raise ImportError(error) from None


def contenders(
    workload: Workload, arrays: list[Array], device: OpenCLDevice
) -> dict[str, Contender]:
    is_plain = workload == workload.without_epilogue() and workload.output.dtype == "float32"
    if not isinstance(workload, Product) or not is_plain:
        return {}
    data, weight, out = *map(device.to_device, arrays), device.empty(workload.output)
    buffers = [device.buffer_of(each) for each in (data, weight, out)]
    enqueue = partial(clblast.launcher(device, Gemm(*workload.sizes)), buffers)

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

    return {"CLBlast": Contender(_FILE, result, seconds)}
