"""An output may replace an earlier output of its kind, but never one of its own inputs.

Paths are resolved first, since `new/../model.onnx` names the model as soon as `new` is made.
"""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from autotune.errors import Error


def require_no_input(output: Path, inputs: Iterable[Path]) -> None:
    """Raise `Error` if `output` is one of `inputs`, even through a symbolic or a hard link."""
    real = real_path(output)
    if not real.is_file():
        return
    for each in inputs:
        if each.is_file() and each.samefile(real):
            raise Error(f"writing {output} would destroy the input {each}; choose another place")


def require_kind(output: Path, kind: str, is_of_kind: Callable[[Path], bool]) -> None:
    """Raise `Error` if `output` holds something else. An empty file or a pipe may be replaced."""
    real = real_path(output)
    if real.is_file() and real.stat().st_size and not is_of_kind(real):
        raise Error(f"{output} is not {kind}, and would be lost; choose another place")


def real_path(path: Path) -> Path:
    """Resolve links. Unlike `Path.resolve`, leave a loop of links for the write to report."""
    return Path(os.path.realpath(path))
