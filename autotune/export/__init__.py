"""This package writes kernels or a network as a C library, for programs with no Python."""

from autotune.export.kernels import export

__all__ = ["export"]
