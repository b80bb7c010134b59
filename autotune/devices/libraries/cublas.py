"""cuBLAS, through NVIDIA's own bindings."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import addressof, c_float
from functools import cache
from typing import Any

from autotune.devices.device import Buffer, Launcher
from autotune.devices.module_api import ModuleDevice
from autotune.errors import DeviceError, InvalidConfig, MachineError
from autotune.forking import new_lock
from autotune.plan import Gemm

_DTYPES = {"float32": 0, "float16": 2, "bfloat16": 14}  # cudaDataType
_ONE, _ZERO = c_float(1), c_float(0)
_lock = new_lock()  # a handle has one stream at a time


@cache
def load() -> Any:
    try:
        importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas")
        return importlib.import_module("nvmath.bindings.cublas")
    except (ImportError, RuntimeError, OSError):
        hint = "pip install nvmath-python nvidia-cublas (nvidia-cublas-cu12 for CUDA 12)"
        raise MachineError(f"cuBLAS or its bindings are missing: {hint}") from None


def launcher(device: ModuleDevice, gemm: Gemm) -> Launcher:
    cublas, handle, dtype = load(), _handle(device), _DTYPES[gemm.dtype]
    m, n, k, kinds = gemm.m, gemm.n, gemm.k, cublas.ComputeType
    arithmetic = kinds.COMPUTE_32F_FAST_TF32 if gemm.allows_tf32 else kinds.COMPUTE_32F

    def enqueue(buffers: Sequence[Buffer]) -> None:
        a, b, c = (each.pointer for each in buffers)
        with _lock, device.current(), _translated():
            cublas.set_stream(handle, device.stream())
            # Its matrices are column-major, so it computes the transpose of c.
            cublas.gemm_strided_batched_ex(
                *(handle, cublas.Operation.T, cublas.Operation.N, n, m, k, addressof(_ONE)),
                *(b, dtype, k, n * k),
                *(a, dtype, k, m * k),
                *(addressof(_ZERO), c, dtype, n, m * n),
                *(gemm.batch, arithmetic, cublas.GemmAlgo.DEFAULT),
            )

    return enqueue


@cache
def _handle(device: ModuleDevice) -> int:
    with device.current(), _translated():
        handle: int = load().create()
        load().set_math_mode(handle, load().Math.DISALLOW_REDUCED_PRECISION_REDUCTION)
    return handle


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except load().cuBLASError as error:
        is_refusal = error.status in (load().Status.NOT_SUPPORTED, load().Status.ARCH_MISMATCH)
        raise (InvalidConfig if is_refusal else DeviceError)(f"cuBLAS: {error}") from None
