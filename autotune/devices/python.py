"""A Python function with no GPU array runs on this device: the processor, with no compiler."""

import os
import platform
import sys

from autotune.cores import usable_cores
from autotune.devices import host
from autotune.devices.info import DeviceInfo, model_slug
from autotune.target import Target


def discover() -> list[DeviceInfo]:
    is_linux = sys.platform == "linux"
    name = host.name() if is_linux else os.uname().machine
    options = {"kind": "llvm", "model": model_slug(name), "compute_units": usable_cores()}
    target = Target(options | ({"vector_width": host.vector_width()} if is_linux else {}))
    memory = host.memory_bytes()
    return [
        DeviceInfo("python:0", name, "Python", platform.python_version(), target, memory, memory)
    ]
