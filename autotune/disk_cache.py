"""The cache keeps bytes between processes. Losing them, or failing to keep them, only costs time.

Entries are run as machine code and hold weights. So each is a file with a checksum, and only its
user can reach it. `diskcache` keeps no checksum, and its SQLite index is unsafe on NFS.
"""

import hashlib
import os
import stat
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from autotune import paths


class Area(NamedTuple):
    folder: str
    max_bytes: int


KERNELS = Area("entries", 256 << 20)  # Other small entries go here too.
MODELS = Area("models", 4 << 30)  # These are kept apart, so that weights do not evict kernels.
# A survey of an area reads the status of thousands of files, and a model puts hundreds. So a
# process surveys with its first entry, and then whenever it has added this share of the limit.
_SHARE_BETWEEN_SURVEYS = 0.01
_bytes_until_survey = Counter[Path]()


def get(key: str, area: Area = KERNELS) -> bytes | None:
    name = _name(key)
    try:
        path = private_folder(area.folder) / name
        with open(path, "rb", buffering=0, opener=_open_plainly) as file:
            if not _is_only_ours(os.fstat(file.fileno())):
                return None
            checksum, data = file.read(4), file.readall()
    except OSError:
        return None
    with suppress(OSError):
        path.touch()  # The least recently used entries are evicted first.
    return data if checksum == _checksum(name, data) else None


def put(key: str, data: bytes, area: Area = KERNELS) -> None:
    name = _name(key)
    with suppress(OSError):
        folder = private_folder(area.folder)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            draft.writelines([_checksum(name, data), data])
        Path(draft.name).replace(folder / name)
        _bytes_until_survey[folder] -= len(data)
        if _bytes_until_survey[folder] <= 0:
            _bytes_until_survey[folder] = int(area.max_bytes * _SHARE_BETWEEN_SURVEYS)
            _evict(folder, area.max_bytes)


def private_folder(name: str) -> Path:
    """Return a folder of the cache that no other user can enter, or raise `OSError`."""
    root = paths.cache()
    for folder in root, root / name:
        if not folder.is_dir():
            folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if status.st_uid != os.geteuid():
            raise PermissionError(f"{folder} belongs to another user")
        if status.st_mode & 0o077:
            folder.chmod(status.st_mode & 0o700)
    return root / name


def stamp(files: Iterable[Path]) -> str:
    """Return text for a key, which changes when any of the files does."""
    return str([(str(file), _status(file)) for file in files])


def _open_plainly(path: str, flags: int) -> int:
    """Open without following a link or waiting on a pipe, which another user may have left."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _is_only_ours(status: os.stat_result) -> bool:
    is_writable_by_others = status.st_mode & 0o022
    is_ours = status.st_uid == os.geteuid()
    return stat.S_ISREG(status.st_mode) and is_ours and not is_writable_by_others


def _evict(folder: Path, max_bytes: int) -> None:
    files = [(entry.stat(follow_symlinks=False), entry.path) for entry in os.scandir(folder)]
    total = 0
    for status, name in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        total += status.st_size
        if total > max_bytes:
            Path(name).unlink()


def _name(key: str) -> str:
    return hashlib.sha256(os.fsencode(key)).hexdigest()[:32]


def _checksum(name: str, data: bytes) -> bytes:
    """Return a checksum that also covers the name, so that no entry can stand in for another."""
    return zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(4)


def _status(file: Path) -> tuple[int, ...]:
    try:
        status = file.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
