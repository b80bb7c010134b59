"""Bytes kept between processes. Losing them, or being unable to keep them, only costs time."""

import hashlib
import os
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

from autotune import paths

MAX_BYTES = 256 << 20


def get(key: str) -> bytes | None:
    path = _path(key)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        path.touch()  # the least recently used go first
    data = stored[4:]
    return data if stored[:4] == _checksum(data) else None


def put(key: str, data: bytes) -> None:
    path = _path(key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(_checksum(data) + data)
        Path(draft.name).replace(path)
        _evict(path.parent)


def _evict(folder: Path) -> None:
    files = [(entry.stat(), entry.path) for entry in os.scandir(folder)]
    total = 0
    for status, name in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        total += status.st_size
        if total > MAX_BYTES:
            Path(name).unlink()


def _path(key: str) -> Path:
    return paths.cache() / "entries" / hashlib.sha256(os.fsencode(key)).hexdigest()[:32]


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)
