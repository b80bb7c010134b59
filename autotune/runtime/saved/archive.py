"""A saved model is a zip archive without compression, whose checksums reveal any damage."""

import json
import os
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from autotune import overwriting
from autotune.errors import Error
from autotune.tensor import Array

FORMAT = 1
_MANIFEST = "autotune-model.json"  # It is the first member, so its name marks the file's start.
_HEADER = struct.Struct("<26xHH")  # A member's header ends with the lengths of two more fields.
_DAMAGE = (zipfile.BadZipFile, struct.error, KeyError, NotImplementedError, ValueError)
_REPACKED = "was unpacked and zipped again, or is damaged; use the file as `save` wrote it"


def is_saved_model(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _starts_as_one(file)
    return False


def _starts_as_one(file: IO[bytes]) -> bool:
    """A file that is cut short still counts."""
    start = file.read(_HEADER.size + len(_MANIFEST))
    return start.startswith(b"PK") and start[_HEADER.size :] == _MANIFEST.encode()


def _what_else(file: IO[bytes]) -> str:
    """Say what a file is that does not start as a saved model, if it is a common stand-in."""
    start = os.pread(file.fileno(), 64, 0)
    if not start:
        return "is empty; copy it again"
    if start.startswith(b"version https://git-lfs"):
        return "is only a Git LFS pointer; fetch the model with `git lfs pull`"
    if start.startswith(b"\x1f\x8b"):
        return "is compressed with gzip; unpack it first"
    with suppress(*_DAMAGE):
        names = zipfile.ZipFile(file).namelist()
        if any(name.rpartition("/")[2] == _MANIFEST for name in names):
            return _REPACKED
        if inner := [name for name in names if name.endswith(".autotune")]:
            return f"is an archive that holds {inner[0]}; unpack it first"
    return "is not a model that `save` wrote, or its start is damaged; `compile` takes ONNX files"


def write(
    path: Path, manifest: dict[str, Any], members: Iterable[tuple[str, bytes | memoryview]]
) -> None:
    """Replace the file all at once, and only if it is a saved model or is empty."""
    real = overwriting.real_path(path)
    draft = real.with_name(f".autotune-{os.urandom(8).hex()}.draft")
    try:
        if os.path.lexists(real) and not real.is_file():
            raise Error(f"cannot save to {path}, which is not a plain file")
        overwriting.require_kind(path, "a saved model", is_saved_model)
        with draft.open("xb") as file:
            if real.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(real.stat().st_mode))
            _write_members(file, {"format": FORMAT} | manifest, members)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(real)
    except OSError as error:
        raise Error(f"cannot save to {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def _write_members(
    file: IO[bytes], manifest: dict[str, Any], members: Iterable[tuple[str, bytes | memoryview]]
) -> None:
    """No member has a date, so the same model makes the same file."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest, separators=(",", ":")))
        for name, contents in members:
            archive.writestr(zipfile.ZipInfo(name), contents)


class Reader:
    """Several threads may read at once. What cannot be read whole raises `Error`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._translated(), ExitStack() as on_failure:
            if not path.is_file():
                raise Error(f"there is no file {path}")
            self._file = on_failure.enter_context(path.open("rb"))
            if not _starts_as_one(self._file):
                raise Error(f"{path} {_what_else(self._file)}")
            self._directory = zipfile.ZipFile(self._file)
            if any(each.compress_type == zipfile.ZIP_DEFLATED for each in self._directory.filelist):
                raise Error(f"{path} {_REPACKED}")
            on_failure.pop_all()

    def close(self) -> None:
        self._file.close()

    def manifest(self) -> dict[str, Any]:
        with self._translated():
            found: dict[str, Any] = json.loads(self.read(_MANIFEST))
            if (number := found["format"]) != FORMAT:
                raise Error(
                    f"{self._path} has format {number}, and this release reads only format "
                    f"{FORMAT}; upgrade autotune"
                )
        return found

    def read(self, name: str) -> bytes:
        with self._translated():
            nbytes = self._directory.getinfo(name).file_size
            if nbytes > os.fstat(self._file.fileno()).st_size:
                raise zipfile.BadZipFile(f"{name} is longer than the file")
        self.read_into(name, memory := np.empty(nbytes, np.uint8))
        return memory.tobytes()

    def read_into(self, name: str, memory: Array) -> None:
        """Fill an array of bytes. zipfile would copy them twice, and hold the GIL as it did."""
        with self._translated():
            info, descriptor, done = self._directory.getinfo(name), self._file.fileno(), 0
            if info.compress_type != zipfile.ZIP_STORED or info.file_size != len(memory):
                raise zipfile.BadZipFile(f"{name} is compressed, or has the wrong length")
            if not 0 <= info.header_offset <= os.fstat(descriptor).st_size:
                raise zipfile.BadZipFile(f"{name} lies outside the file")
            lengths = _HEADER.unpack(os.pread(descriptor, _HEADER.size, info.header_offset))
            start = info.header_offset + _HEADER.size + sum(lengths)
            while done < len(memory):
                if not (count := os.preadv(descriptor, [memory.data[done:]], start + done)):
                    raise zipfile.BadZipFile(f"{name} ends early")
                done += count
            if zlib.crc32(memory.data) != info.CRC:
                raise zipfile.BadZipFile(f"{name} does not match its checksum")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Error(f"cannot read {self._path}: {error.strerror}") from None
        except _DAMAGE as error:
            raise Error(f"{self._path} is truncated or damaged ({error}); copy it again") from None
