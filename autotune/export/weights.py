"""This module writes a model's file of weights, which files/model/weights.h.j2 reads."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from autotune.tensor import Array

_WORD_BYTES = 8


class WeightsFile:
    MAGIC = "autotune weights"

    def __init__(self, name: str, arrays: Mapping[str, Array]) -> None:
        """`arrays` are in the file's order, each named after what it holds."""
        self.name, self._arrays = name, arrays
        self.identity = hashlib.sha256(" ".join(arrays).encode()).hexdigest()[:32]
        self.checksums = {buffer: int(_words(array).sum()) for buffer, array in arrays.items()}

    @classmethod
    def is_at(cls, path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(len(cls.MAGIC)) == cls.MAGIC.encode()

    def __iter__(self) -> Iterator[bytes | memoryview]:
        yield f"{self.MAGIC}{self.identity}".encode()
        for array in self._arrays.values():
            yield _words(array).data


def _words(array: Array) -> Array:
    flat = array.reshape(-1).view(np.uint8)
    return np.pad(flat, (0, -flat.size % _WORD_BYTES)).view("<u8")
