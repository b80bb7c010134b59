"""PoCL's compiled kernels, kept in our own cache.

PoCL's cache grows without bound, aborts the process over a damaged file, and hides the device if
the home folder is read-only. Nor do its program binaries help: asking for one compiles each kernel
again, and not in the form that a launch uses. So PoCL gets a temporary folder, and each program's
part of it is archived.
"""

import atexit
import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import TypeVar

from autotune import disk, disk_cache
from autotune.devices.environment import defaulted
from autotune.forking import new_lock

T = TypeVar("T")
_LOCK = new_lock()
_built: list[tuple[str, set[Path], set[Path]]] = []  # a key, its folders, and the files archived


def redirected() -> AbstractContextManager[None]:
    """Start PoCL within this context, so that it keeps its files in our folder."""
    return defaulted("POCL_CACHE_DIR", str(_folder()))


def is_in_use() -> bool:
    """Our cache is not in use if the user has given PoCL a folder."""
    return "POCL_CACHE_DIR" not in os.environ


def require_room() -> None:
    """PoCL aborts the process if a write fails, whether at a build or at a first launch."""
    disk.require_room(os.environ.get("POCL_CACHE_DIR", _folder()))


def cached(key: str, build: Callable[[], T]) -> T:
    require_room()
    root = _folder()
    with _LOCK:
        before = set(root.glob("*/*/"))
        if archive := disk_cache.get(key):
            with zipfile.ZipFile(io.BytesIO(archive)) as files:
                files.extractall(root, [n for n in files.namelist() if not (root / n).exists()])
        restored = _files(set(root.glob("*/*/")) - before)
        program = build()
        folders = set(root.glob("*/*/")) - before
    if folders:  # or this process has built it before
        _built.append((key, folders, _archive(key, folders, restored)))
    return program


def save() -> None:
    """Archive the machine code too, which appears at a kernel's first launch."""
    while _built:
        _archive(*_built.pop())


def _archive(key: str, folders: set[Path], saved: set[Path]) -> set[Path]:
    files = _files(folders)
    if files - saved:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for file in files:
                archive.write(file, file.relative_to(_folder()))
        disk_cache.put(key, buffer.getvalue())
    return files


def _files(folders: set[Path]) -> set[Path]:
    return {file for each in folders for kind in ("*.bc", "*.so") for file in each.rglob(kind)}


@cache
def _folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="autotune-"))
    atexit.register(_save_and_remove, folder, os.getpid())
    return folder


def _save_and_remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave it to its parent
        save()
        shutil.rmtree(folder, ignore_errors=True)
