"""A schedule autotuner for CUDA and OpenCL kernels."""

from autotune import ops
from autotune.errors import Error
from autotune.target import Target, register_kind

__all__ = ["Error", "Target", "ops", "register_kind"]
