"""A schedule autotuner for CUDA and OpenCL kernels."""

from autotune import ops
from autotune.dispatch import build
from autotune.errors import Error
from autotune.records import read_log
from autotune.search.tuning import tune
from autotune.target import Target, register_kind

__all__ = ["Error", "Target", "build", "ops", "read_log", "register_kind", "tune"]
