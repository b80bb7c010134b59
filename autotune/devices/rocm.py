"""This module finds ROCm's libraries, which are seldom on the loader's path."""

import os
from contextlib import suppress
from ctypes import CDLL
from functools import cache
from pathlib import Path

from autotune.errors import MachineError


@cache
def load(*names: str) -> CDLL:
    """Load the first of these libraries that is present."""
    folder = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")
    for name in names:
        files = [f"lib{name}.so", *(f"lib{name}.so.{major}" for major in range(12, 0, -1))]
        for file in *(str(folder / each) for each in files), *files:
            with suppress(OSError):
                return CDLL(file)
    raise MachineError(f"there is no lib{names[0]}.so: install ROCm, or set ROCM_PATH")
