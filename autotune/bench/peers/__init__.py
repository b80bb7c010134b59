"""A peer is a library that our kernels are compared with.

A module here has `contenders` for workloads, `network_contenders` for whole networks, or both.
One that takes changing sizes also has `session` and `VERSION`. One whose default may be less
than float32 has `lowered_contenders` for that.
"""

import importlib
import os
from contextlib import suppress
from types import ModuleType

from autotune.devices import DeviceInfo

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads this on import.

_MODULES = {
    "PyTorch": "pytorch",
    "ONNX Runtime": "onnx_runtime",
    "OpenVINO": "open_vino",
    "NumPy": "plain_numpy",
    "CLBlast": "clblast",
}


def installed(info: DeviceInfo) -> dict[str, ModuleType]:
    """Return, by name, the peers that are installed and can run on this device."""
    if info.id.startswith("cuda"):
        return _imported("PyTorch")
    if not info.target.is_cpu:
        return _imported("CLBlast") if info.id.startswith("opencl") else {}
    on_our_queue = ["CLBlast"] if info.id.startswith("opencl") else []
    return _imported("PyTorch", "ONNX Runtime", "OpenVINO", "NumPy", *on_our_queue)


def installed_for_networks(info: DeviceInfo) -> dict[str, ModuleType]:
    if info.id.startswith("cuda"):
        return _imported("ONNX Runtime", "PyTorch")
    return _imported("ONNX Runtime", "OpenVINO", "PyTorch") if info.target.is_cpu else {}


def installed_for_traffic(info: DeviceInfo) -> dict[str, ModuleType]:
    if info.id.startswith("cuda"):
        return _imported("ONNX Runtime")
    return _imported("ONNX Runtime", "OpenVINO") if info.target.is_cpu else {}


def _imported(*names: str) -> dict[str, ModuleType]:
    modules = {}
    for name in names:
        with suppress(ImportError, OSError):  # OSError means that a shared library is missing.
            modules[name] = importlib.import_module(f"{__name__}.{_MODULES[name]}")
    return modules
