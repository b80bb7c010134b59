"""The effects of a call are its result and its arguments afterwards. Trials compare them."""

import math
import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Number
from pathlib import PurePath
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from autotune.measure.array_copies import to_host
from autotune.measure.mismatch import mismatch
from autotune.ops.user.values import is_array, is_torch
from autotune.ops.workload import default_tolerance
from autotune.tensor import Tensor

Leaves = dict[str, Any]  # Numbers and arrays are NumPy's own copies.
Tolerance = float | Mapping[str, float] | None
_NUMBERS = int, float, complex, np.number, np.bool_
_ITEMS = re.compile(r"(\.\w+)\[.*")  # This matches an attribute, and the way into its items.
_OPAQUE = type, FunctionType, ModuleType, Number, PurePath  # These keep caches, or are whole.


@dataclass(frozen=True)
class Effects:
    result: Leaves
    before: Leaves
    arguments: Leaves
    changed: list[str]  # These arguments differ from what they were.
    returned: list[str]  # These arguments are part of the result.

    @staticmethod
    def of(
        result: Any, arguments: Mapping[str, Any], before: Leaves, outputs: Collection[str] = ()
    ) -> "Effects":
        """`outputs` count as changed, though they may have held the answer already."""
        results, after = dict(walk({"result": result})), dict(walk(arguments))
        given_back = {id(each) for each in results.values() if is_array(each)}
        returned = [name for name, each in after.items() if id(each) in given_back]
        now = copied(after)
        kept = (name for name in now if name in before and name not in outputs)
        same = {name for name in kept if _same(now[name], before[name])}
        changed = [name for name in now if name not in same]
        return Effects(copied(results), before, now, changed, returned)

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
            elif self.is_void and not right.is_void:
                changed, returned = (", ".join(each) or "nothing" for each in (exempt, theirs))
                return f"it changes {changed}, but the reference gives {returned}"
        if is_reference and not self.is_void and right.is_void and self.returned:
            ours = theirs = {}  # It returns the argument that the reference only fills.
        if odd := ours.keys() ^ theirs or _unmatched(self.arguments, right.arguments):
            name = max(sorted(odd), key=len)
            return f"{name} is {'not expected' if name in ours | self.arguments else 'missing'}"
        pairs = [(n, *_written(ours[n], theirs[n], self.before.get(n))) for n in ours]
        pairs += [
            (name, *_written(self.arguments[name], right.arguments[name], self.before.get(name)))
            for name in dict.fromkeys([*right.changed, *self.changed])
            if name not in exempt and name in self.arguments and name in right.arguments
        ]
        faults = (_difference(*pair, tolerance, is_reference) for pair in pairs)
        return next(filter(None, faults), None)


def _unmatched(ours: Leaves, right: Leaves) -> set[str]:
    """Return what only one call has left in its arguments.

    An object may keep a cache that differs from config to config, in a container or a private
    attribute. So of its attributes, only a public one that we lack altogether counts.
    """
    found, wanted = ({_ITEMS.sub(r"\1", name) for name in each} for each in (ours, right))
    missing = {name for name in wanted - found if "._" not in name}
    return missing | {name for name in found - wanted if "." not in name}


def walk(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    visited: dict[int, Any] = {}
    for name, value in arguments.items():
        yield from _walk(name, value, (), visited)


def copied(leaves: Leaves) -> Leaves:
    return {name: _copied(value) for name, value in leaves.items()}


def _walk(
    name: str, value: Any, path: tuple[int, ...], visited: dict[int, Any]
) -> Iterator[tuple[str, Any]]:
    """Yield the arrays and plain values in a value, each with the expression that reaches it."""
    if id(value) in path or id(value) in visited:
        return
    items: list[tuple[str, Any]] = []
    if isinstance(value, Mapping):
        items = [(f"[{key!r}]", each) for key, each in value.items()]
    elif isinstance(value, tuple | list | deque):
        is_numbers = all(issubclass(each, _NUMBERS) for each in {*map(type, value)})
        if isinstance(value, tuple) or not is_numbers:
            items = [(f"[{place}]", each) for place, each in enumerate(value)]
    elif is_array(value):
        items = _array_parts(value)
        if is_torch(value) and value.is_leaf and value.grad is not None:
            yield f"{name}.grad", value.grad
    elif not isinstance(value, _OPAQUE) and (items := _attributes(value)):
        visited[id(value)] = value  # Objects that refer to each other have countless paths.
    if not items:
        yield name, value
    for suffix, each in items:
        yield from _walk(name + suffix, each, (*path, id(value)), visited)


def _attributes(value: Any) -> list[tuple[str, Any]]:
    classes = (vars(each) for each in type(value).__mro__ if "__slots__" in vars(each))
    slots = [n for each in classes for n in each if isinstance(each[n], MemberDescriptorType)]
    held = {name: getattr(value, name, None) for name in slots} | dict(
        getattr(value, "__dict__", {})
    )
    return [(f".{name}", each) for name, each in held.items()]


def _array_parts(array: Any) -> list[tuple[str, Any]]:
    """A table's columns have dtypes of their own, and a sparse matrix may not fit when dense."""
    if hasattr(array, "columns"):
        return [(f"[{name!r}]", array[name]) for name in array.columns]
    if isinstance(array, np.ma.MaskedArray):
        return [(".mask", np.ma.getmaskarray(array)), (".compressed()", array.compressed())]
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
    if isinstance(value, Number | np.generic | list | deque):
        return np.array(value)
    if isinstance(value, set):
        return value.copy()
    with suppress(TypeError, ValueError):  # as for an array of ctypes
        return value if isinstance(value, bytes) else np.array(memoryview(value))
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


def _written(actual: Any, expected: Any, before: Any) -> tuple[Any, Any]:
    """Zero what neither call wrote. It may be huge, as in `np.empty`, and set the tolerance."""
    arrays = actual, expected, before
    if not all(map(_is_numeric, arrays)) or len({each.shape for each in arrays}) > 1:
        return actual, expected
    is_written = (actual != before) | (expected != before)
    actual, expected = (np.where(is_written, e, np.zeros((), e.dtype)) for e in arrays[:2])
    return actual, expected


def _difference(
    name: str, actual: Any, expected: Any, tolerance: Tolerance, is_reference: bool
) -> str | None:
    if isinstance(tolerance, Mapping):
        tolerance = tolerance.get(re.split(r"[.\[]", name)[0])
    if tolerance == math.inf or _same(actual, expected):
        return None
    if (fields := _fields(actual)) and fields == _fields(expected):
        pairs = ((f"{name}[{each!r}]", actual[each], expected[each]) for each in fields)
        return next(filter(None, (_difference(*e, tolerance, is_reference) for e in pairs)), None)
    if not all(_is_numeric(each) for each in (actual, expected)):
        # The message is logged, and these may be the caller's text.
        found, wanted = ("None" if e is None else type(e).__name__ for e in (actual, expected))
        return f"{name} differs" if found == wanted else f"{name} is {found}, not {wanted}"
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


def _fields(value: Any) -> tuple[str, ...] | None:
    return value.dtype.names if isinstance(value, np.ndarray) else None


def _is_numeric(value: Any) -> bool:
    is_numpy = isinstance(value, np.ndarray)
    return is_numpy and (value.dtype.kind in "biufc" or "float" in value.dtype.name)
