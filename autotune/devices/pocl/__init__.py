"""Every patch to PoCL, a module each, which starts with its reason.

For each, tests/devices/test_pocl_faults.py has a test that fails once the wheel no longer needs it.
The wheel is pinned, since `wheel` and `header` reach into that one build.
"""

from autotune.devices.pocl import cache, first_launch, header, precompile, threads, wheel

__all__ = ["PLATFORM", "cache", "first_launch", "header", "precompile", "threads", "wheel"]

PLATFORM = "Portable Computing Language"
