"""Kernels as a C library with a CMake project, for programs that have no Python."""

from autotune.export.project import export

__all__ = ["export"]
