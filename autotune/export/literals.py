"""These functions write values as C literals."""

import string
from collections.abc import Iterable, Sequence

import numpy as np

from autotune.errors import Error

# These are DLPack's codes. Its headers before 0.8 have no name for a boolean.
_TYPE_CODES = {
    "float": "kDLFloat",
    "bfloat": "kDLBfloat",
    "int": "kDLInt",
    "uint": "kDLUInt",
    "bool": "6",
}
# The characters ? and * are escaped too, since they could make a trigraph or end a comment.
_PLAIN = set(range(ord(" "), ord("~") + 1)) - set(b'"\\?*')


def braced(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def array(items: Sequence[int], element: str) -> str:
    return f"(const {element}[]){braced(items or [0])}"


def quoted(text: str) -> str:
    """Return a UTF-8 string literal that is also safe in a comment. A NUL is spelled out."""
    encoded = text.replace("\0", "\\0").encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if b in _PLAIN else f"\\{b:03o}" for b in encoded) + '"'


def dl_type(dtype: str) -> str:
    if not (code := _TYPE_CODES.get(dtype.rstrip(string.digits))):
        raise Error(f"a C library cannot take a tensor of {dtype}")
    return braced([code, 8 * np.dtype(dtype).itemsize, 1])


def c_type(dtype: str) -> str:
    """Return the C type of a dtype. C has no 16-bit floats, so one is passed as its bits."""
    floats = {"float32": "float", "float64": "double"}
    return floats.get(dtype, "uint16_t" if "float" in dtype else f"{dtype}_t")


def scalar_sizes(dtypes: Sequence[str | None]) -> str:
    """Return an array with the size of each of a launch's arguments, and 0 for a buffer."""
    sizes = [np.dtype(dtype).itemsize if dtype else 0 for dtype in dtypes]
    return array(sizes, "int") if any(sizes) else "NULL"
