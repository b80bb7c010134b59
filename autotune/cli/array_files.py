"""This module reads and writes NumPy's files. It replaces only earlier files of the same kind."""

import urllib.parse
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from autotune import overwriting
from autotune.errors import Error
from autotune.tensor import Array

_LONGEST_NAME = 200  # This leaves room in a file's name for a number and the suffix.


def load(path: Path) -> Array | dict[str, Array]:
    """Return the array of an .npy file, or those of an .npz file by name."""

    def native(array: Array) -> Array:
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    try:
        if _is_npy(path):
            return native(np.load(path))
        if not _is_npz(path):
            raise Error(f"{path} is not a file that numpy.save or numpy.savez wrote")
        with np.load(path) as archive:
            return {name: native(archive[name]) for name in archive}
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except Error:
        raise
    except Exception as error:  # NumPy, zipfile and zlib share no base class for a damaged file.
        raise Error(f"cannot read the arrays of {path}: {error}") from None


def is_unnamed(arrays: Mapping[str, Array]) -> bool:
    """`numpy.savez` numbers the arrays that it is given without names."""
    return list(arrays) == [f"arr_{n}" for n in range(len(arrays))]


def require_npz_place(path: Path, inputs: Sequence[Path]) -> None:
    """Raise `Error` if the path may not be written. Commands check this before they compile."""
    overwriting.require_no_input(path, inputs)
    overwriting.require_kind(path, "an .npz file", _is_npz)


def save_npz(path: Path, named: Mapping[str, Array], inputs: Sequence[Path]) -> None:
    """Write as `numpy.savez` does, which would take an array named "file" for its own argument."""
    require_npz_place(path, inputs)
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in named.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def save_each(folder: Path, named: Mapping[str, Array], inputs: Sequence[Path]) -> None:
    """Write an .npy file for each array, or none at all if one of them may not be written."""
    paths = [folder / _file_name(name, number) for number, name in enumerate(named)]
    for path in paths:
        overwriting.require_no_input(path, inputs)
        overwriting.require_kind(path, "an .npy file", _is_npy)
    folder.mkdir(parents=True, exist_ok=True)
    for path, array in zip(paths, named.values(), strict=True):
        np.save(path, array)


def _file_name(name: str, number: int) -> str:
    """Return an array's file name, escaped as in a URL because ONNX's names hold slashes."""
    stem = urllib.parse.quote(name, safe="")
    return f"{stem}.npy" if len(stem) <= _LONGEST_NAME else f"{stem[:_LONGEST_NAME]}-{number}.npy"


def _is_npy(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(np.lib.format.MAGIC_LEN).startswith(np.lib.format.MAGIC_PREFIX)


def _is_npz(path: Path) -> bool:
    """Judge a file by its members' names, since PyTorch's checkpoints are zip files too."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        return False
    return bool(names) and all(name.endswith(".npy") for name in names)
