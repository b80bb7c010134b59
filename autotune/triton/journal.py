"""A journal lets one process at a time tune a kernel, and tells the next what killed the last."""

import fcntl
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from autotune.records import writing

# A trial may itself tune a kernel, through a hook or a second decorator. It takes another journal,
# since it would wait for ever for the one that is held.
_DEPTH = ContextVar("depth", default=0)


class Journal:
    """It holds the records that are to be logged if the process dies now."""

    def __init__(self, file: BinaryIO, log: Path) -> None:
        self._file = file
        *left, _ = file.read().decode(errors="replace").split("\n")
        # A death while several configs compiled blames none, so they now compile one at a time.
        self.is_wary = len(left) > 1
        if len(left) == 1:
            writing.append(log, left)
        self.note([])

    def note(self, lines: Sequence[str]) -> None:
        self._file.truncate(0)
        self._file.write("".join(f"{line}\n" for line in lines).encode())


@contextmanager
def held(log: Path, kernel: str) -> Iterator[Journal]:
    """Wait for the kernel's journal. It lies beside the log, so that other hosts see it too."""
    writing.append(log, [])
    log, depth = log.resolve(), _DEPTH.get()
    name = hashlib.sha256(f"{kernel} {depth}".encode()).hexdigest()[:12]
    path = log.with_name(f".{log.name}.{name}.trial")
    while True:
        with path.open("a+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not os.fstat(file.fileno()).st_nlink:  # Its last holder has removed it.
                continue
            file.seek(0)
            journal, token = Journal(file, log), _DEPTH.set(depth + 1)
            try:
                yield journal
            finally:
                _DEPTH.reset(token)
                path.unlink(missing_ok=True)
            return
