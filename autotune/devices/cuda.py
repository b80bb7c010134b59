"""The CUDA backend."""

from autotune.devices.device import DeviceInfo
from autotune.errors import DeviceError


def discover() -> list[DeviceInfo]:
    raise DeviceError("the CUDA backend is not written yet")
