"""The native backend: kernels in OpenCL C, compiled by clang and run on OpenMP's threads."""

from autotune.devices.llvm.device import discover, misfit, open_device, present, require_runnable

__all__ = ["discover", "misfit", "open_device", "present", "require_runnable"]
