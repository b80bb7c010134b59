"""autotune tunes the kernels of neural networks for CPUs and GPUs."""

import importlib
from types import ModuleType

from autotune import ops
from autotune.dispatch import build
from autotune.errors import Error
from autotune.graph.compiling import compile
from autotune.records import read_log
from autotune.search.tuning import tune
from autotune.target import Target, register_kind

__all__ = ["Error", "Target", "build", "compile", "ops", "read_log", "register_kind", "tune"]


def __getattr__(name: str) -> ModuleType:
    if name == "torch":  # PyTorch is optional, and slow to import.
        return importlib.import_module("autotune.torch")
    raise AttributeError(f"module 'autotune' has no attribute {name!r}")
