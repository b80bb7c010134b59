"""These functions compare a result with the right one, and say where it is wrong."""

import math
from typing import Any

import numpy as np

from autotune.tensor import Array, is_float

MODEL_TOLERANCE, HALF_MODEL_TOLERANCE = 1e-3, 2e-2  # These are relative to the largest magnitude.


def mismatch(
    actual: Array, expected: Array, tolerance: float, name: str = "out", before: Array | None = None
) -> str | None:
    """Describe the first wrong value, or return None. `before` is the array before the run."""
    stored = actual
    if actual.dtype == "bfloat16":
        actual = actual.astype(np.float32)
    if is_float(actual.dtype):
        largest = np.abs(expected).max(where=np.isfinite(expected), initial=0)
        with np.errstate(invalid="ignore"):
            right = np.abs(actual - expected) <= tolerance * largest
        if not right.all():
            right |= (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    else:
        right = actual == expected
    if right.all():
        return None
    first = tuple(int(i) for i in np.unravel_index(np.argmin(right), actual.shape))
    count = f"{actual.size - np.count_nonzero(right)} of {actual.size} values are wrong"
    if before is not None and stored[first].tobytes() == before[first].tobytes():
        # On a CPU, a sum keeps the exact bits of a NaN that is added to it.
        adds = ", or was added to without being an input" if np.isnan(actual[first]) else ""
        return f"{count}: {name}{list(first)} was never written{adds}"
    found, wanted = (
        f"{a[first]:{'' if a.dtype.kind in 'iu' else '.7g'}}" for a in (actual, expected)
    )
    return f"{count}: {name}{list(first)} is {found}, not {wanted}"


def disagreement(expected: dict[str, Array], outputs: Any, allowed: float = 0) -> str | None:
    """Describe a model's first wrong output, or return None. `outputs` is one array or several."""
    arrays = [outputs] if isinstance(outputs, np.ndarray) else outputs
    if len(arrays) != len(expected):
        return f"there are {len(arrays)} outputs, not {len(expected)}"
    pairs = zip(expected.items(), arrays, strict=True)
    faults = (tensor_fault(name, array, wanted, allowed) for (name, wanted), array in pairs)
    return next(filter(None, faults), None)


def tensor_fault(name: str, actual: Array, expected: Array, allowed: float = 0) -> str | None:
    """Describe a model's wrong tensor, or return None. `allowed` may widen the tolerance."""
    if fault := misfit(name, actual, expected):
        return fault
    tolerance = max(allowed, HALF_MODEL_TOLERANCE if expected.itemsize == 2 else MODEL_TOLERANCE)
    fault = mismatch(np.atleast_1d(actual), np.atleast_1d(expected), tolerance)
    return fault and f"{name}: {fault}"


def error_of(actual: Array, expected: Array) -> float:
    """Return the largest difference over the largest finite magnitude that is expected."""
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    if not differs.any():
        return 0.0
    largest = np.abs(theirs).max(where=np.isfinite(theirs), initial=0)
    with np.errstate(all="ignore"):
        error = float(np.abs(ours[differs] - theirs[differs]).max() / largest)
    return math.inf if math.isnan(error) else error


def misfit(name: str, actual: Array, expected: Array) -> str | None:
    """Describe a wrong shape or dtype, or return None."""
    if (actual.shape, actual.dtype) == (expected.shape, expected.dtype):
        return None
    return f"{name} is {actual.dtype} {actual.shape}, not {expected.dtype} {expected.shape}"
