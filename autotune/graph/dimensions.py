"""In an ONNX shape, an extent travels as the name of a dimension, which ONNX's inference keeps."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import onnx_ir as ir

from autotune.extent import Extent, NeedsSize, parse
from autotune.tensor import Shape

_MARK = "\N{UNIT SEPARATOR}"  # It tells our names from those of the file and of ONNX.
_LONGEST = 2000  # characters in the expression for a size
_parsed = lru_cache(maxsize=4096)(parse)


def require_short(sizes: Iterable[Any]) -> None:
    """Each of a chain of clamped slices doubles an expression, so it would never be compiled."""
    if any(isinstance(n, Extent) and len(repr(n)) > _LONGEST for n in sizes):
        raise NeedsSize("the expression for one of its sizes is too long")


def as_onnx(shape: Iterable[Any]) -> ir.Shape:
    return ir.Shape([f"{_MARK}{n!r}" if isinstance(n, Extent) else n for n in shape])


def from_onnx(shape: ir.Shape) -> Shape | None:
    """Return None if a size is not known."""
    sizes = []
    for size in shape:
        if isinstance(size, int) and size >= 0:
            sizes.append(size)
        elif not isinstance(size, int) and (size.value or "").startswith(_MARK):
            sizes.append(_parsed(str(size.value)[1:]))
        else:
            return None
    return tuple(sizes)
