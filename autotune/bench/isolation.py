"""Benchmarks run in a child process, which is replaced whenever a call ends it."""

import sys
from collections.abc import Callable
from multiprocessing import spawn
from typing import Any, Self, TypeVar

from autotune.process import Subprocess

T = TypeVar("T")


class Isolated:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._process: Subprocess | None = None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call the function in the child and return its result. Any failure raises `Error`."""
        if not (self._process and self._process.is_alive):
            self._process = Subprocess()
        if function.__module__ == "__main__":  # The child must first import the script.
            script = sys.modules["__main__"].__file__
            self._process.call(spawn.import_main_path, script, timeout=self._timeout)
        return self._process.call(function, *arguments, timeout=self._timeout)

    def close(self) -> None:
        if self._process:
            self._process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
