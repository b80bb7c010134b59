"""This module describes the device that Triton runs on, as our own backends would."""

import time
from collections.abc import Callable
from typing import Any

import triton

from autotune.devices import python
from autotune.devices.info import DeviceInfo, model_slug
from autotune.errors import DeviceError
from autotune.target import Target

# For each of Triton's backends, this has our target's kind, its option and our runtime's name.
_BACKENDS = {"cuda": ("cuda", "arch", "CUDA"), "hip": ("rocm", "mcpu", "HIP")}


def current(is_interpreted: bool) -> DeviceInfo:
    """The interpreter counts as the host, so its times never guide a GPU."""
    if is_interpreted:
        return python.discover()[0]
    driver = triton.runtime.driver.active
    number, gpu = driver.get_current_device(), driver.get_current_target()
    if gpu.backend not in _BACKENDS:
        raise DeviceError(f"Triton's backend {gpu.backend} is not supported; use triton.autotune")
    kind, option, runtime = _BACKENDS[gpu.backend]
    properties = driver.get_device_interface().get_device_properties(number)
    architecture = f"sm_{gpu.arch}" if kind == "cuda" else gpu.arch
    options = {
        "kind": kind,
        "model": model_slug(properties.name or architecture),
        option: architecture,
        "compute_units": properties.multi_processor_count,
    }
    name, memory, version = properties.name, properties.total_memory, f"Triton {triton.__version__}"
    target = Target(options)
    return DeviceInfo(f"{gpu.backend}:{number}", name, runtime, version, target, memory, memory)


def is_capturing(is_interpreted: bool) -> bool:
    """Return whether launches are going into a CUDA graph, where nothing can be waited for."""
    if is_interpreted:
        return False
    return bool(triton.runtime.driver.active.get_device_interface().is_current_stream_capturing())


def synchronize(is_interpreted: bool) -> None:
    if not is_interpreted:
        triton.runtime.driver.active.get_device_interface().synchronize()


def by_the_clock(call: Callable[[], Any], quantiles: Any = None) -> list[float]:
    """This is `do_bench` for the interpreter, which has none."""
    started = time.perf_counter()
    call()
    return [1000 * (time.perf_counter() - started)] * 3
