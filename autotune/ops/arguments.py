"""These checks turn what a caller passed into the normal form that a workload holds."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from autotune.errors import Error, unknown
from autotune.extent import Extent
from autotune.tensor import Shape, learn_dtype

FLOATS = ("float32", "float16")
FACTORS = (*FLOATS, "bfloat16")  # of products and convolutions
MOVABLE = (*FLOATS, "int64", "int32", "int8", "uint8", "bool")  # by copies and elementwise steps


def integers(name: str, given: Any, minimum: int | None = None) -> tuple[int, ...]:
    """Return one whole number or several as a tuple. Symbolic extents pass as they are."""
    values = tuple(given) if isinstance(given, Iterable) else (given,)
    numbers = [n for n in values if not isinstance(n, Extent)]
    if not all(isinstance(n, int | np.integer) and not isinstance(n, bool) for n in numbers):
        raise Error(f"{name} takes whole numbers, not {_brief(given)}")
    if minimum is not None and any(n < minimum for n in numbers):
        raise Error(f"{name} takes numbers of at least {minimum}, not {given!r}")
    return tuple(n if isinstance(n, Extent) else int(n) for n in values)


def integer(name: str, given: Any, minimum: int | None = None) -> int:
    values = integers(name, given, minimum)
    if len(values) != 1:
        raise Error(f"{name} takes one number, not {given!r}")
    return values[0]


def shape(name: str, given: Any, axes: str | None = None) -> Shape:
    """Return a shape, which must have a size for each of the comma-separated `axes`, if given."""
    sizes = integers(f"the shape of {name}", given, minimum=1)
    if axes and len(sizes) != len(axes.split(",")):
        raise Error(f"{name} needs the shape ({axes}), not {sizes}")
    return sizes


def axis(given: int, data: Shape) -> int:
    if not -len(data) <= given < len(data):
        raise Error(f"data of shape {data} has no axis {given}")
    return given % len(data)


def one_of(name: str, given: Any, choices: Collection[str]) -> str:
    if not isinstance(given, str) or given not in choices:
        raise unknown(name, given, choices)
    return given


def dtype(given: Any, choices: Collection[str] = FLOATS) -> str:
    name = np.dtype(given).name if isinstance(given, type | np.dtype) else given
    if not isinstance(name, str) or name not in choices:
        raise Error(f"dtype {name!r} is not supported here; choose from {', '.join(choices)}")
    learn_dtype(name)
    return name


def flag(name: str, given: Any) -> bool:
    if not isinstance(given, int | np.bool_) or given not in (0, 1):
        raise Error(f"{name} is True or False, not {_brief(given)}")
    return bool(given)


def _brief(given: Any) -> str:
    return f"an array of shape {given.shape}" if isinstance(given, np.ndarray) else repr(given)
