"""Running functions in another process, so that a crash or a hang costs only one of them."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

from autotune.errors import Error

T = TypeVar("T")


class Isolated:
    """A process that serves call after call, and is replaced when one of them ends it."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._process: Any = None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """What the function returns. Any kind of failure is raised as `Error`."""
        if self._process is None:
            self._start()
        try:
            self._pipe.send((function, arguments))
            if not self._pipe.poll(self._timeout):
                self.close()
                raise Error(f"it did not finish within {self._timeout:g} s")
            value: T
            value, failure = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            code = self.close()
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise Error(f"the process crashed ({cause})") from None
        if failure is not None:
            self.close()
            raise Error(failure)
        return value

    def close(self) -> int:
        """End the process, and return its exit code."""
        process, self._process = self._process, None
        if process is None:
            return 0
        process.kill()
        process.join()
        self._pipe.close()
        return int(process.exitcode)

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # a fork hangs once OpenCL has been used
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    os.dup2(2, 1)  # stdout is for the parent's results
    warnings.showwarning = lambda message, *where, **more: print(
        f"warning: {message}", file=sys.stderr
    )
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError):
        while True:
            function, arguments = pipe.recv()
            try:
                pipe.send((function(*arguments), None))
            except Exception as error:
                pipe.send((None, str(error) if isinstance(error, Error) else repr(error)))


def _exit_with_parent() -> None:
    """An endless kernel must not outlive a parent that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
