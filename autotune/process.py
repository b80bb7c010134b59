"""Functions are called in a child process, so that a crash or a hang costs only that process."""

import importlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from autotune import cores, disk
from autotune.errors import Error

T = TypeVar("T")

_IMPORT_ROOT = Path(__file__).parents[1]
_CACHE_VARIABLES = ("AUTOTUNE_HOME", "POCL_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR")
_SENT_BY_OTHERS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class TimedOut(Error):
    """The call took too long, and the process has been ended."""


class Killed(Error):
    """Something else ended the process, so the call is not to blame."""


class Subprocess:
    """The child is a new interpreter, since a fork hangs once OpenCL or OpenMP has been used.

    It ends when its parent does. What it prints goes to the parent's stderr or, if it is `quiet`,
    only into the message about a crash. With `own_caches` it shares no cached file. It imports
    `modules` at once, and not only when a call needs them.
    """

    def __init__(
        self,
        variables: Mapping[str, str] = {},
        *,
        quiet: bool = False,
        own_caches: bool = False,
        modules: Iterable[str] = (),
    ) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="autotune-"))
        self._connection, theirs = Pipe()
        self._lock = threading.Lock()
        environment = {
            **os.environ,
            **variables,
            **dict.fromkeys(_CACHE_VARIABLES if own_caches else (), str(self._folder)),
            "PYTHONPATH": os.pathsep.join(filter(None, [*sys.path, str(_IMPORT_ROOT)])),
        }
        command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"]
        with theirs, (self._folder / "output").open("wb") as output, cores.unbound():
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(self._folder), *modules],
                stdin=subprocess.PIPE,
                stdout=output if quiet else 2,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=environment,
                process_group=0,  # Ctrl-C then reaches only the parent.
            )

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    def call(self, function: Callable[..., T], *arguments: Any, timeout: float) -> T:
        """Call the function and return its result. A failure ends the child and raises `Error`."""
        try:
            self._connection.send((function, arguments))
            if self._connection.poll(min(timeout, 1e6)):
                value: T
                value, message = self._connection.recv()
                if message is None:
                    return value
                failure = Error(message)
            else:
                failure = TimedOut(f"it was stopped after {timeout:.3g} s")
        except (EOFError, OSError):
            failure = self._death()
        try:
            disk.require_room(self._folder)  # The child's files must still be there.
        finally:
            self.kill()
        raise failure

    def kill(self) -> None:
        with self._lock:
            if self.is_alive:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            assert self._process.stdin
            self._process.stdin.close()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _death(self) -> Error:
        last_words = []
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        with suppress(OSError):
            last_words = (self._folder / "output").read_text(errors="replace").splitlines()[-1:]
        status = self._process.returncode or 0
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        message = ": ".join([f"the process died ({how})", *last_words])
        return Killed(message) if -status in _SENT_BY_OTHERS else Error(message)


def _serve() -> None:
    connection, folder = Connection(int(sys.argv[1])), sys.argv[2]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.showwarning = lambda message, *where, **more: print(f"warning: {message}", flush=True)
    watchdog = threading.Thread(target=_exit_with_parent, args=(folder,), daemon=True)
    watchdog.start()
    for module in sys.argv[3:]:
        importlib.import_module(module)
    with suppress(EOFError, ConnectionError):
        while True:
            _answer(connection)
    watchdog.join()


def _answer(connection: Connection) -> None:
    function, arguments = connection.recv()
    try:
        connection.send((function(*arguments), None))
    except Exception as error:
        connection.send((None, str(error) if isinstance(error, Error) else repr(error)))


def _exit_with_parent(folder: str) -> None:
    """Wait for standard input to close, as it does however the parent dies, and then exit."""
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    # The child leads its own group, so this ends it and any linker that it started, and no other.
    os.killpg(os.getpid(), signal.SIGKILL)
