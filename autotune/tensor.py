"""The shape and type of an array, without its contents."""

import importlib
import math
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from autotune.errors import Error

Array = NDArray[Any]
Shape = tuple[int, ...]

MAX_ELEMENTS = 2_000_000_000  # Kernels index with 32 bits, and the rest is room for tails.


class Tensor(NamedTuple):
    shape: Shape
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        learn_dtype(self.dtype)
        return np.dtype(self.dtype).itemsize

    @property
    def scope(self) -> str:
        """The kind of device memory that holds it."""
        return "global"

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize


class Texture(Tensor):
    """Rows, columns and the four values of a texel, in an OpenCL image."""

    __slots__ = ()

    @property
    def scope(self) -> str:
        return "texture"


def learn_dtype(name: str) -> None:
    """Teach NumPy a dtype that it lacks, such as bfloat16. That can take a second."""
    if name not in np.sctypeDict:
        importlib.import_module("ml_dtypes")


def is_float(dtype: DTypeLike) -> bool:
    """By name, since to NumPy bfloat16 is not of the kind "f"."""
    if isinstance(dtype, str):
        learn_dtype(dtype)
    return "float" in np.dtype(dtype).name


def as_scalar(name: str, given: Any, dtype: str) -> Any:
    """A number as a NumPy scalar. A float may be rounded, but an integer must fit."""
    is_numpy = isinstance(given, np.generic | np.ndarray) and not given.ndim
    number = given.item() if is_numpy else given
    if isinstance(number, Real if is_float(dtype) else Integral):
        with suppress(OverflowError):
            return np.dtype(dtype).type(number)
    raise Error(f"{name} takes one number that fits {dtype}, not {given!r}")
