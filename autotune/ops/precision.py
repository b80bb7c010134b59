"""A precision permits a float32 product to round its factors. Sums are always float32."""

from typing import Any

from autotune.errors import Error

# This maps each precision to the largest error of one workload, over its largest magnitude.
TOLERANCES = {"exact": 1e-4, "bf16x3": 1e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 1e-2}
PRECISIONS = tuple(TOLERANCES)
# tf32 has the fraction of float16 and the range of bfloat16, so it is as good as either.
ALLOW_TF32 = ("tf32", "float16", "bfloat16")


def known_precision(given: Any) -> str:
    """The error lists them all, since the nearest in spelling to bf16 is not the one meant."""
    if not isinstance(given, str) or given not in PRECISIONS:
        raise Error(f"unknown precision {given!r}; choose from {', '.join(PRECISIONS)}")
    return given


def checked_precision(given: Any, dtype: str, *, has_winograd: bool = False) -> str | None:
    """Return the normal form of a caller's `precision`, which is None if it changes nothing."""
    if given is None:
        return None
    if known_precision(given) == "exact":
        return "exact" if has_winograd else None
    if dtype != "float32":
        raise Error(f'precision="{given}" is for float32, not {dtype}')
    return str(given)
