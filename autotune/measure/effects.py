"""The effects of a call are its result and its arguments afterwards. Trials compare them."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from numbers import Number
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from autotune.measure.mismatch import mismatch
from autotune.measure.snapshot import to_host
from autotune.ops.user.values import is_array, is_torch
from autotune.ops.workload import default_tolerance
from autotune.tensor import Tensor

Leaves = dict[str, Any]  # Numbers and arrays are NumPy's own copies.
Tolerance = float | Mapping[str, float] | None
_NUMBERS = int, float, complex, np.number, np.bool_


@dataclass(frozen=True)
class Effects:
    result: Leaves
    arguments: Leaves
    changed: list[str]  # These arguments differ from what they were.
    returned: list[str]  # These arguments are part of the result.

    @staticmethod
    def of(result: Any, arguments: Mapping[str, Any], before: Leaves) -> "Effects":
        results, after = dict(_walk("result", result, ())), dict(walk(arguments))
        given_back = {id(each) for each in results.values() if is_array(each)}
        returned = [name for name, each in after.items() if id(each) in given_back]
        now = copied(after)
        changed = [name for name in now if name not in before or not _same(now[name], before[name])]
        return Effects(copied(results), now, changed, returned)

    @property
    def shows_work(self) -> bool:
        """If not, an argument that is an output may have held the answer already."""
        arrays = [e for e in self.result.values() if isinstance(e, np.ndarray) and e.ndim]
        return bool(self.changed) or len(arrays) > len(self.returned)

    @property
    def is_void(self) -> bool:
        return list(self.result) == ["result"] and self.result["result"] is None

    def fault(self, right: "Effects", tolerance: Tolerance, is_reference: bool) -> str | None:
        """Describe the first difference from the right effects, or return None."""
        ours, theirs, exempt = self.result, right.result, []
        if is_reference and not right.changed:
            # A reference may return what the function writes into its arguments.
            exempt = self.changed if self.is_void and not right.is_void else self.returned
            if self.is_void and len(self.changed) == len(theirs):
                ours = {name: self.arguments[name] for name in self.changed}
                theirs = dict(zip(ours, theirs.values(), strict=True)) if exempt else ours
        if is_reference and not self.is_void and right.is_void and self.returned:
            ours = theirs = {}  # It returns the argument that the reference only fills.
        # An object may keep a cache of its own, which differs from config to config.
        gained = {name for name in self.arguments.keys() ^ right.arguments if "." not in name}
        if odd := ours.keys() ^ theirs or gained:
            name = max(sorted(odd), key=len)
            return f"{name} is {'not expected' if name in ours | self.arguments else 'missing'}"
        pairs = [(name, ours[name], theirs[name]) for name in ours]
        pairs += [
            (name, self.arguments[name], right.arguments[name])
            for name in dict.fromkeys([*right.changed, *self.changed])
            if name not in exempt and name in self.arguments and name in right.arguments
        ]
        faults = (_difference(*pair, tolerance, is_reference) for pair in pairs)
        return next(filter(None, faults), None)


def walk(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in arguments.items():
        yield from _walk(name, value, ())


def copied(leaves: Leaves) -> Leaves:
    return {name: _copied(value) for name, value in leaves.items()}


def _walk(name: str, value: Any, path: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """Yield the arrays and plain values in a value, each with the expression that reaches it."""
    if id(value) in path:
        return
    items: list[tuple[str, Any]] = []
    if isinstance(value, Mapping):
        items = [(f"[{key!r}]", each) for key, each in value.items()]
    elif isinstance(value, tuple | list):
        if isinstance(value, tuple) or not all(
            issubclass(e, _NUMBERS) for e in {*map(type, value)}
        ):
            items = [(f"[{place}]", each) for place, each in enumerate(value)]
    elif is_array(value):
        items = _array_parts(value)
    elif is_dataclass(value) and not isinstance(value, type):
        items = [(f".{each.name}", getattr(value, each.name, None)) for each in fields(value)]
    elif not isinstance(value, type | FunctionType | ModuleType):
        items = [(f".{key}", each) for key, each in getattr(value, "__dict__", {}).items()]
    if not items:
        yield name, value
    for suffix, each in items:
        yield from _walk(name + suffix, each, (*path, id(value)))


def _array_parts(array: Any) -> list[tuple[str, Any]]:
    """A table's columns have dtypes of their own, and a sparse matrix may not fit when dense."""
    if hasattr(array, "columns"):
        return [(f"[{name!r}]", array[name]) for name in array.columns]
    if hasattr(array, "tocsr"):
        (array := array.tocsr(copy=True)).sum_duplicates()
        return [(f".{name}", getattr(array, name)) for name in ("indptr", "indices", "data")]
    if is_torch(array) and "sparse" in str(array.layout):
        array = array.detach().to_sparse_coo().coalesce()
        return [(".indices()", array.indices()), (".values()", array.values())]
    return []


def _copied(value: Any) -> Any:
    if is_array(value):
        return np.array(to_host(value))
    if isinstance(value, Number | np.generic | list):
        return np.array(value)
    if isinstance(value, bytearray | set):
        return value.copy()
    # An object with neither contents nor a way to compare is known only by its class.
    compares = any("__eq__" in vars(each) for each in type(value).__mro__[:-1])
    return value if value is None or compares else type(value)


def _same(one: Any, other: Any) -> bool:
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray)):
        return type(one) is type(other) and bool(one == other)
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if one.dtype.hasobject:
        return repr(one.tolist()) == repr(other.tolist())
    return one.tobytes() == other.tobytes()


def _difference(
    name: str, actual: Any, expected: Any, tolerance: Tolerance, is_reference: bool
) -> str | None:
    if isinstance(tolerance, Mapping):
        tolerance = tolerance.get(re.split(r"[.\[]", name)[0])
    if tolerance == math.inf or _same(actual, expected):
        return None
    if not all(_is_numeric(each) for each in (actual, expected)):
        return f"{name} is {actual!r:.60}, not {expected!r:.60}"
    if is_reference and actual.size == expected.size == 1:
        expected = expected.reshape(actual.shape)
    if actual.shape != expected.shape:
        return f"{name} has the shape {actual.shape}, not {expected.shape}"
    if tolerance is None:  # A reference is often computed in a wider type.
        tolerance = default_tolerance(Tensor((), (actual if is_reference else expected).dtype.name))
    kinds = actual.dtype.kind + expected.dtype.kind
    if "c" in kinds:
        actual, expected = (np.stack([e.real, e.imag], -1) for e in (actual, expected))
    if kinds.strip("biu"):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    fault = mismatch(actual, expected, tolerance, name)
    return fault and fault.replace("1 of 1 values are wrong: ", "").replace("[] is", " is")


def _is_numeric(value: Any) -> bool:
    is_numpy = isinstance(value, np.ndarray)
    return is_numpy and (value.dtype.kind in "biufc" or "float" in value.dtype.name)
