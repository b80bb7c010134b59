"""Tuners that share a log claim configs, so that no two of them measure the same one."""

import fcntl
import hashlib
import os
import tempfile
import weakref
from collections import defaultdict
from pathlib import Path

from autotune.records import Record, writing
from autotune.records.log import MAX_LINE_BYTES, opened, parse_line


class Claim:
    """A claim tells this user's other tuners that a live process is measuring a config."""

    def __init__(self, name: str) -> None:
        digest = hashlib.sha256(os.fsencode(name)).hexdigest()[:24]
        path = Path(tempfile.gettempdir(), f"autotune-{os.getuid()}-{digest}.claim")
        self._file = os.open(path, os.O_CREAT | os.O_WRONLY, 0o600)
        self.release = weakref.finalize(self, _remove, self._file, path)

    def take(self, *, wait: bool = False) -> bool:
        return _lock(self._file, wait)


def _lock(file: int, wait: bool) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def _remove(file: int, path: Path) -> None:
    if _lock(file, wait=False):  # Otherwise another tuner still holds the claim.
        path.unlink(missing_ok=True)
    os.close(file)


class SharedLog:
    """This follows a log, and reads the records that are appended to it from now on."""

    def __init__(self, path: Path) -> None:
        writing.append(path, [])
        self._path = path.resolve()
        self._status = self._path.stat()
        self._offset = self._status.st_size
        self._unread: defaultdict[str, list[Record]] = defaultdict(list)

    def claim(self, name: str) -> Claim:
        return Claim(f"{self._path} {name}")

    def new_records(self, key: str) -> list[Record]:
        """Return a workload's records since the last call, or all if the log was replaced."""
        if self._path.exists():
            self._read_on()
        return self._unread.pop(key, [])

    def _read_on(self) -> None:
        with opened(self._path) as file:
            status = os.fstat(file.fileno())
            if not os.path.samestat(status, self._status) or status.st_size < self._offset:
                self._status, self._offset = status, 0
            file.seek(self._offset)
            while data := file.readline(MAX_LINE_BYTES + 1):
                if not data.endswith(b"\n") and len(data) <= MAX_LINE_BYTES:
                    return  # The last line is still being written.
                self._offset += len(data)
                for record in parse_line(data, str(self._path))[0]:
                    self._unread[record.workload.key].append(record)
